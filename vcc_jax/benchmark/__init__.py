"""Speed, memory and scaling on this machine. It imports no data library."""
