// Turns weights into colours, and draws the key to them.

const RAMPS = {
  light: {
    plus: [[250, 251, 253], [205, 236, 178], [72, 184, 194], [34, 94, 168], [8, 29, 88]],
    minus: [[250, 251, 253], [253, 212, 158], [252, 141, 89], [205, 45, 30], [112, 0, 0]],
  },
  dark: {
    plus: [[26, 30, 38], [49, 72, 140], [33, 145, 140], [104, 204, 96], [253, 231, 37]],
    minus: [[26, 30, 38], [110, 40, 56], [190, 55, 60], [245, 125, 80], [255, 205, 180]],
  },
};
const PATCH_OPACITY = 0.72;

/** `shade` takes a weight to between -1 and 1, and `ticks` are the weights that the key names. */
class Scale {
  constructor(theme, isSigned, shade, ticks) {
    Object.assign(this, { ramps: RAMPS[theme], isSigned, shade, ticks });
  }

  /** Every head and row shares this scale. It is logarithmic above an even share, so small weights still show. */
  static ofWeights(theme, isSigned, keys) {
    const even = Math.max(50, keys);
    const shade = (weight) => (Math.sign(weight) * Math.log1p(Math.min(1, Math.abs(weight)) * even)) / Math.log1p(even);
    return new Scale(theme, isSigned, shade, isSigned ? [-1, -0.1, 0, 0.1, 1] : [0, 0.02, 0.1, 0.3, 1]);
  }

  static upTo(theme, top) {
    return new Scale(theme, false, (share) => Math.min(1, Math.max(0, share / top)), [0, top / 2, top]);
  }

  channels(shade) {
    const stops = shade < 0 ? this.ramps.minus : this.ramps.plus;
    const along = Math.abs(shade) * (stops.length - 1);
    const below = Math.min(Math.floor(along), stops.length - 2);
    return stops[below].map((channel, n) => Math.round(channel + (stops[below + 1][n] - channel) * (along - below)));
  }

  /** Colours a cell, with black or white text, whichever stands out more. */
  fill(cell, weight) {
    const [shade, isPatch] = [this.shade(weight), cell.classList.contains("patch")];
    const channels = this.channels(shade);
    const light = sum(channels.map((channel, n) => [0.2126, 0.7152, 0.0722][n] * (channel / 255) ** 2.2));
    cell.style.setProperty("--shade", shade.toFixed(3));
    cell.style.backgroundColor = `rgb(${channels.join(" ")} / ${isPatch ? PATCH_OPACITY : 1})`;
    cell.style.color = light > 0.18 ? "black" : "white";
  }

  paint(canvas, { values, width, height }) {
    Object.assign(canvas, { width, height });
    const image = new ImageData(width, height);
    this.table ??= range(511).map((step) => [...this.channels(step / 255 - 1), 255]);
    values.forEach((value, cell) => image.data.set(this.table[Math.round(255 * (1 + this.shade(value)))], 4 * cell));
    // This keeps so many small canvases off the GPU, where each would cost a context.
    canvas.getContext("2d", { willReadFrequently: true }).putImageData(image, 0, 0);
    return canvas;
  }

  image(cells, box) {
    const href = this.paint(element("canvas"), cells).toDataURL();
    return shape("image", { href, preserveAspectRatio: "none", style: "image-rendering: pixelated", ...box });
  }

  key(caption) {
    const [left, width, steps, low] = [4, 280, 70, this.isSigned ? -1 : 0];
    const bar = range(steps).map((step) => {
      const fill = `rgb(${this.channels(low + ((1 - low) * step) / (steps - 1)).join(" ")})`;
      return shape("rect", { x: left + (step * width) / steps, y: 16, width: width / steps + 0.5, height: 9, fill });
    });
    const ticks = this.ticks.map((weight, place) => {
      const x = left + (width * (this.shade(weight) - low)) / (1 - low);
      const anchor = place === 0 ? "start" : place === this.ticks.length - 1 ? "end" : "middle";
      return shape("text", { x, y: 38, "text-anchor": anchor }, percent(weight).replace(".0%", "%"));
    });
    return drawing(288, 42, `Key: ${caption}`, shape("text", { x: left, y: 11 }, caption), ...bar, ...ticks);
  }
}
