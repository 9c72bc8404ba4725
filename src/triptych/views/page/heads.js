// Shows a thumbnail of every head, by layer or in the order of a score.

const SCORES = {
  induction: ["induction", "the weight on the token after a token's earlier copy, measured on repeated random tokens"],
  previous_token: ["previous token", "the weight on the token before, measured on repeated random tokens"],
  duplicate_token: ["duplicate token", "the weight on a token's earlier copy, measured on repeated random tokens"],
  direct_share: ["direct share", "what the head adds directly to the logit of the answer"],
  entropy: ["entropy", "its entropy on this input, in nats. The most focused heads come first"],
};
const THUMBNAIL_CELLS = 48;

class Heads extends Part {
  constructor(panel) {
    super("heads", panel);
  }

  build() {
    const { map, weights, scale } = this.panel;
    const scores = map.scores[this.view.sort];
    const layers = [...range(map.layers.length), ...(scores || map.layers.length < 2 ? [] : [MEAN])];
    const heads = [...range(map.heads), ...(scores ? [] : [MEAN])];
    this.heads = layers.flatMap((layer) => heads.map((head) => ({ layer, head, score: scores?.[layer * map.heads + head] })));
    if (scores) this.heads.sort((a, b) => (this.view.sort === "entropy" ? 1 : -1) * (a.score - b.score));
    this.cells = this.heads.map((each) => {
      const name = this.panel.headName(each);
      const cell = Object.assign(element("div", "head"), { title: name, ariaLabel: name });
      each.canvas = cell.appendChild(element("canvas"));
      if (!this.model.grid) scale.paint(each.canvas, weights.matrix(each.layer, each.head, THUMBNAIL_CELLS));
      return cell;
    });
    choosable(this.cells, (place) => {
      const { layer, head } = this.heads[place];
      this.panel.changed(this.panel, { layer, head });
    });
    this.find(".overview").classList.toggle("sorted", Boolean(scores));
    const note = scores ? this.arrangeByScore() : this.arrangeByLayer(layers, heads);
    const kept = map.layers.length < map.depth ? ` This page holds ${map.layers.length} of the ${map.depth} layers.` : "";
    this.write(".order", note + kept);
  }

  /** Returns the note that says how to read them, as `arrangeByLayer` does. */
  arrangeByScore() {
    const [{ map }, overview, [first]] = [this.panel, this.find(".overview"), this.heads];
    const shortName = ({ layer, head }) => `${map.layers[layer]}.${head}`;
    this.heads.forEach((each, place) => {
      // Rounding twice turns -0.00 into 0.00.
      const score = (+each.score.toFixed(2)).toFixed(2);
      this.cells[place].append(element("b", "", shortName(each)), element("span", "", score));
    });
    overview.style.gridTemplateColumns = "repeat(auto-fill, minmax(40px, 1fr))";
    overview.replaceChildren(...this.cells);
    const meaning = `${shortName(first)} means layer ${map.layers[first.layer]}, head ${first.head}`;
    return `${meaning}. The number below it is ${SCORES[this.view.sort][1]}.`;
  }

  arrangeByLayer(layers, heads) {
    const [{ map }, overview] = [this.panel, this.find(".overview")];
    const every = Math.ceil(map.heads / 16);
    const top = heads.map((head) => element("span", "axis", head === MEAN ? "all" : head % every ? "" : head));
    const rows = layers.flatMap((layer, row) => [
      element("span", "axis layer", layer === MEAN ? "all" : map.layers[layer]),
      ...this.cells.slice(row * heads.length, (row + 1) * heads.length),
    ]);
    overview.style.gridTemplateColumns = `max-content repeat(${heads.length}, minmax(0, 64px))`;
    overview.replaceChildren(element("span"), ...top, ...rows);
    return "A row for each layer and a column for each head, counted from 0. “All” is their mean.";
  }

  showChosen() {
    const { layer, head } = this.panel.choice;
    markChosen(this.cells, this.heads.findIndex((each) => each.layer === layer && each.head === head));
  }

  /** An image's matrix says little, so its thumbnails show the query's row on the grid of patches. */
  showQuery(query) {
    if (!this.model.grid) return;
    const [[height, width], { weights, scale }] = [this.model.grid, this.panel];
    for (const { canvas, layer, head } of this.heads) {
      scale.paint(canvas, { values: weights.row(layer, head, query).values.subarray(-height * width), height, width });
    }
  }
}
