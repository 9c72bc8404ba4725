// Defines the colours, and draws thumbnails, the key, the labelled matrix and the saved picture.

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
const MOST_LABELS = 48;
const LONGEST_LABEL = 14;

/** The user's text only ever enters the page through these two, as text. */
function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function shape(tag, attributes, ...content) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...content);
  return made;
}

function drawing(width, height, label, ...content) {
  const style = { "font-family": "system-ui, sans-serif", "font-size": 11, fill: "currentColor" };
  return shape("svg", { width, height, viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": label, ...style }, ...content);
}

const percent = (share) => `${(100 * share).toFixed(1)}%`.replace("-", "−");

function shortened(text, most) {
  const characters = [...new Intl.Segmenter().segment(text)].map((each) => each.segment);
  return characters.length > most ? `${characters.slice(0, most - 1).join("")}…` : text;
}

/** `shade` takes a weight to between -1 and 1, and `ticks` are the weights that the key names. */
class Scale {
  constructor(theme, isSigned, shade, ticks) {
    Object.assign(this, { ramps: RAMPS[theme], isSigned, shade, ticks });
  }

  /** Every head and row shares this scale. It is logarithmic above an even share, so small weights still show. */
  static ofWeights(theme, isSigned, keys) {
    const even = Math.max(50, keys);
    const shade = (weight) => (Math.sign(weight) * Math.log1p(Math.min(1, Math.abs(weight)) * even)) / Math.log1p(even);
    return new Scale(theme, isSigned, shade, isSigned ? [-1, -0.1, 0, 0.1, 1] : [0, 0.01, 0.03, 0.1, 0.3, 1]);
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
    const [left, width, steps, low] = [18, 264, 66, this.isSigned ? -1 : 0];
    const bar = range(steps).map((step) => {
      const fill = `rgb(${this.channels(low + ((1 - low) * step) / (steps - 1)).join(" ")})`;
      return shape("rect", { x: left + (step * width) / steps, y: 16, width: width / steps + 0.5, height: 9, fill });
    });
    const ticks = this.ticks.map((weight) => {
      const x = left + (width * (this.shade(weight) - low)) / (1 - low);
      return shape("text", { x, y: 38, "text-anchor": "middle" }, percent(weight).replace(".0%", "%"));
    });
    return drawing(304, 42, `Key: ${caption}`, shape("text", { x: left, y: 11 }, caption), ...bar, ...ticks);
  }
}

/** Draws a matrix whose rows look at its columns. Past MOST_LABELS, only evenly spaced ones are labelled. */
function labelledMatrix(scale, cells, rows, columns) {
  const cell = (count) => Math.min(22, Math.max(13, 260 / count), (13 * MOST_LABELS) / count);
  const [tall, wide] = [cell(rows.length), cell(columns.length)];
  const named = (items) => {
    const every = Math.ceil(items.length / MOST_LABELS);
    return items.flatMap((item, place) => (place % every ? [] : [[place, shortened(item.text, LONGEST_LABEL)]]));
  };
  const ruler = Object.assign(element("canvas").getContext("2d"), { font: "11px system-ui, sans-serif" });
  const margin = (items) => 8 + Math.ceil(Math.max(...named(items).map(([, text]) => ruler.measureText(text).width)));
  const box = { x: margin(rows), y: 1, width: wide * columns.length, height: tall * rows.length };
  const anchor = { "text-anchor": "end", "dominant-baseline": "central" };
  const labels = [
    ...named(rows).map(([n, text]) => shape("text", { x: box.x - 4, y: 1 + (n + 0.5) * tall, class: "row", ...anchor }, text)),
    ...named(columns).map(([n, text]) => {
      const transform = `translate(${box.x + (n + 0.5) * wide} ${box.height + 5}) rotate(-90)`;
      return shape("text", { transform, class: "column", ...anchor }, text);
    }),
  ];
  const frame = shape("rect", { ...box, fill: "none", stroke: "grey", "stroke-opacity": 0.4 });
  const size = [box.x + box.width + 2, box.height + margin(columns) + 2];
  return { svg: drawing(...size, "Each row's weights", scale.image(cells, box), frame, ...labels), box, tall };
}

function shadedImage(scale, cells, address) {
  const box = { x: 0, y: 0, width: 360, height: 360 };
  const grey = shape("image", { href: address, style: "filter: grayscale(1); image-rendering: pixelated", ...box });
  return drawing(360, 360, "The image, shaded", grey, scale.image(cells, { ...box, opacity: PATCH_OPACITY }));
}

/** Saves columns of lines and drawings, side by side, as a PNG. */
async function savePicture(columns, name) {
  const [gap, parts] = [16, []];
  const ruler = Object.assign(element("canvas").getContext("2d"), { font: "bold 13px system-ui, sans-serif" });
  let [x, height] = [gap, 0];
  for (const column of columns) {
    let [y, width] = [gap, 0];
    for (const part of column) {
      const isLine = typeof part === "string";
      const line = () => shape("text", { y: 13, "font-size": 13, "font-weight": "bold" }, part);
      const made = isLine ? drawing(Math.ceil(ruler.measureText(part).width) + 4, 18, part, line()) : part;
      parts.push(shape("g", { transform: `translate(${x} ${y})` }, made));
      y += +made.getAttribute("height") + 6;
      width = Math.max(width, +made.getAttribute("width"));
    }
    [x, height] = [x + width + gap, Math.max(height, y + gap)];
  }
  const [across, down] = [x, height].map(Math.ceil);
  const whole = drawing(across, down, name, shape("rect", { width: across, height: down, fill: "white" }), ...parts);
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(new XMLSerializer().serializeToString(whole))}`;
  await image.decode();
  const canvas = Object.assign(element("canvas"), { width: 2 * across, height: 2 * down });
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  const href = URL.createObjectURL(await new Promise((done) => canvas.toBlob(done)));
  Object.assign(element("a"), { href, download: `${name}.png` }).click();
}
