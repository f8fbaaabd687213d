// Text from the data only ever enters the page as text.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Puts the focus where Enter confirms and Tab leads to the first answer. After a mere blur, Tab would go on from
// the button that had it.
export function restFocus() {
  document.activeElement.blur();
  $(document.body.dataset.stage === "done" ? "farewell" : "question").focus({ preventScroll: true });
}
