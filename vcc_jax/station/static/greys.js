// Window and level: from an image's numbers to what the screen shows.

export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
// For an image without units of its own. `step` is 1 where window and level count whole values, as DICOM's do.
const PERCENT = { low: 0, high: 100, step: 0, window: 100, level: 50, isReversed: false, unit: "%" };

export class Greys {
  inverted = false;

  constructor(image) {
    this.image = image;
    this.scale = image.scale ?? PERCENT;
    const { low, high, step, window, level } = this.scale;
    this.lowest = Math.min(low, level - window / 2);
    this.highest = Math.max(high + step, level + window / 2);
    this.widest = 2 * (this.highest - this.lowest);
    this.narrowest = Math.min(window, step ? 2 : this.widest / 2000);
    Object.assign(this, { window, level });
  }

  set(window, level) {
    this.window = clamp(window, this.narrowest, this.widest);
    this.level = clamp(level, this.lowest, this.highest);
  }

  // Both are shares of the present window, so that a narrow window moves finely.
  nudge(wider, higher) {
    this.set(this.window * Math.exp(wider), this.level + higher * this.window);
  }

  showWholeRange() {
    const { low, high, step } = this.scale;
    this.set(high + step - low, (low + high + step) / 2);
  }

  // Of every `stride`th row and column.
  render(stride) {
    const { width, height, channels } = this.image;
    const { numbers, black, span, isReversed } = this.#source();
    const isFlipped = isReversed !== this.inverted;
    const gain = (isFlipped ? -255 : 255) / span;
    const offset = (isFlipped ? 255 : 0) - gain * black;
    const pixels = new ImageData(Math.ceil(width / stride), Math.ceil(height / stride));
    const [out, next] = [pixels.data, channels === 3 ? 1 : 0];
    for (let y = 0, to = 0; y < height; y += stride) {
      for (let x = 0; x < width; x += stride, to += 4) {
        const from = (y * width + x) * channels;
        // The array rounds and clamps, and makes black of NaN, which marks padding.
        out[to] = gain * numbers[from] + offset;
        out[to + 1] = gain * numbers[from + next] + offset;
        out[to + 2] = gain * numbers[from + 2 * next] + offset;
        out[to + 3] = 255;
      }
    }
    return pixels;
  }

  #source() {
    const { values, levels, white } = this.image;
    const { step, isReversed } = this.scale;
    const [black, span] = [this.level - this.window / 2, this.window - step];
    if (!values) return { numbers: levels, black: (black * white) / 100, span: (span * white) / 100, isReversed };
    const isUntouched = this.window === this.scale.window && this.level === this.scale.level;
    if (levels && isUntouched) return { numbers: levels, black: 0, span: white, isReversed: false };
    return { numbers: values, black, span, isReversed };
  }
}
