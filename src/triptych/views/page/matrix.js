// Draws the chosen head's whole matrix at the width that there is, so that its labels never shrink.

const LABEL_HEIGHT = 12;
const LARGEST_CELL = 24;
const WIDEST_LABEL = 150;
const MOST_ROW_LABELS = 80;
const MATRIX_CELLS = 600;
const USUAL_SIDE = { screen: 440, printed: 280 };

const ruler = Object.assign(element("canvas").getContext("2d"), { font: "11px system-ui, sans-serif" });
const widthOf = (text) => Math.ceil(ruler.measureText(text).width);
const marginFor = (labels) => 10 + Math.max(...labels.map(widthOf));

function shortened(text, width) {
  if (widthOf(text) <= width) return text;
  const characters = Array.from(new Intl.Segmenter().segment(text), (each) => each.segment).slice(0, width);
  while (characters.length > 1 && widthOf(`${characters.join("")}…`) > width) characters.pop();
  return `${characters.join("")}…`;
}

/** Takes places in the order in which they are wanted, and keeps those whose label overlaps none before it. */
function withRoom(wanted, cellSize) {
  const kept = [];
  for (const place of wanted) {
    if (kept.every((other) => Math.abs(other - place) * cellSize >= LABEL_HEIGHT)) kept.push(place);
  }
  return kept.sort((a, b) => a - b);
}

/** Lists the places that a row looks at, the strongest first: those with 1%, or a tenth of the largest weight. */
function lookedAt(values) {
  const order = largestFirst(values);
  const least = Math.min(0.01, Math.abs(values[order[0]]) / 10);
  return order.filter((place) => Math.abs(values[place]) > least);
}

class Matrix extends Part {
  constructor(panel) {
    super("matrix", panel);
    this.root.hidden = Boolean(this.model.grid);
  }

  /** Sizes the cells. One too wide for its column gets the whole sheet, and then narrower columns. */
  measure() {
    if (this.root.hidden) return;
    const { queries, keys } = this.panel.weights;
    const labels = ({ items }, width) => items.map((item) => shortened(item.text, Math.min(WIDEST_LABEL, width)));
    const needed = marginFor(labels(queries, WIDEST_LABEL)) + LABEL_HEIGHT * keys.items.length + 2;
    this.root.classList.remove("wide");
    this.root.classList.toggle("wide", needed > this.root.clientWidth);
    const room = Math.max(200, this.root.clientWidth) - 2;
    const [rows, columns] = [labels(queries, 0.4 * room), labels(keys, WIDEST_LABEL)];
    const left = marginFor(rows);
    const usual = USUAL_SIDE[this.root.closest(".printed") ? "printed" : "screen"];
    const square = Math.min(LARGEST_CELL, Math.max(LABEL_HEIGHT + 1, usual / Math.max(rows.length, columns.length)));
    const wide = Math.min(square, (room - left) / columns.length);
    const tall = rows.length > MOST_ROW_LABELS ? Math.min(square, (room - left) / rows.length) : Math.max(wide, LABEL_HEIGHT);
    const box = { x: left, y: 6, width: wide * columns.length, height: tall * rows.length };
    this.layout = { rows, columns, wide, tall, box };
  }

  resize() {
    this.measure();
    this.draw();
  }

  draw() {
    if (this.root.hidden) return;
    const { panel } = this;
    const { weights, choice, query, scale, unit } = panel;
    const { rows, columns, wide, tall, box } = this.layout;
    const namedRows = withRoom([query, ...range(rows.length)], tall);
    const { values } = weights.row(choice.layer, choice.head, query);
    const namedColumns = wide < LABEL_HEIGHT ? withRoom(lookedAt(values), wide) : range(columns.length);
    const label = (text, className, x, y, angle) => {
      const group = shape("g", { transform: `translate(${x} ${y}) rotate(${angle})` });
      group.append(shape("line", { x1: -3, stroke: "grey" }));
      group.append(shape("text", { x: -6, class: className, "text-anchor": "end", "dominant-baseline": "central" }, text));
      return group;
    };
    const labels = [
      ...namedRows.map((n) => label(rows[n], n === query ? "from marked" : "from", box.x, box.y + (n + 0.5) * tall, 0)),
      ...namedColumns.map((n) => label(columns[n], weights.isOmitted[n] ? "to omit" : "to", box.x + (n + 0.5) * wide, box.y + box.height, -90)),
    ];
    const image = scale.image(weights.matrix(choice.layer, choice.head, MATRIX_CELLS), box);
    image.addEventListener("click", (event) => {
      const { top, height } = image.getBoundingClientRect();
      panel.chooseQuery(Math.max(0, Math.min(rows.length - 1, Math.floor(((event.clientY - top) / height) * rows.length))));
    });
    const frame = shape("rect", { ...box, fill: "none", stroke: "grey", "stroke-opacity": 0.4 });
    this.marker = shape("rect", { ...box, height: tall, class: "marker" });
    const size = [box.x + box.width + 2, box.y + box.height + marginFor(columns)].map(Math.round);
    this.find(".cells").replaceChildren(drawing(...size, "Each row's weights", image, frame, ...labels, this.marker));

    this.write("h3", `Every ${unit} · ${panel.headName(choice)}`);
    const reading = `${KIND_NAMES[panel.map.kind]}: each row looks at the columns.`;
    const thinned = " Not all names fit, so only those that the marked row looks at most are given.";
    this.write(".reading", reading + (namedColumns.length < columns.length ? thinned : ""));
    this.showQuery(query);
  }

  showQuery(query) {
    this.marker?.setAttribute("y", this.layout.box.y + query * this.layout.tall);
  }
}
