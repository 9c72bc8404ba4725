// Keeps what is chosen in one model, and has its parts show that.

class Panel {
  /** `view` holds the settings of the whole page, and `changed` is told of each choice that is made here. */
  constructor(model, number, view, changed) {
    Object.assign(this, { model, number, view, changed });
    this.reset();
    this.headline = new Headline(this);
    this.answer = new Answer(this);
    this.row = new Row(this);
    this.heads = new Heads(this);
    this.matrix = new Matrix(this);
  }

  /** Each kind of attention keeps its own choice. `layer` counts the kept layers, and `token` is never a word. */
  reset() {
    const opening = ({ kind, layers }) => ({
      layer: kind === "cross" && layers.length > 1 ? MEAN : layers.length - 1,
      head: MEAN,
      token: null,
    });
    this.choices = Object.fromEntries(this.model.maps.map((map) => [map.kind, opening(map)]));
  }

  get map() {
    return this.model.maps.find((map) => map.kind === this.view.kind) ?? this.model.maps[0];
  }

  get choice() {
    return this.choices[this.map.kind];
  }

  /** Until the reader chooses, a decoder shows its last token, and all others their first. */
  get query() {
    const { owners } = this.weights.queries;
    return owners.at(this.choice.token ?? (this.map.kind === "decoder" ? -1 : 0));
  }

  get unit() {
    return this.model.grid ? "patch" : this.view.words ? "word" : "token";
  }

  headName({ layer, head }) {
    const { layers, depth } = this.map;
    const mean = layers.length < depth ? `Mean of ${layers.length} of the ${depth} layers` : "Mean of layers";
    return `${layer === MEAN ? mean : `Layer ${layers[layer]}`}, ${head === MEAN ? "mean of heads" : `head ${head}`}`;
  }

  chooseQuery(query) {
    this.changed(this, { token: this.weights.queries.members[query][0] });
  }

  /** Moves to the place in the text or image that is chosen in the other model. */
  follow(other) {
    const matches = other.map.matches[this.map.kind];
    if (!matches) return;
    const token = matches[other.choice.token];
    if (token !== null) this.choice.token = token;
    this.choice.unmatched = token === null ? quoted(other.model, other.map.queries.tokens[other.choice.token]) : "";
  }

  /** Builds everything anew, as a change of the page's settings needs. */
  render() {
    const { map, view, model } = this;
    this.weights = new Weights(map, view.words, view.text);
    // An image is always shaded from dark to bright.
    this.scale = Scale.ofWeights(model.grid ? "dark" : view.theme, map.isSigned, this.weights.keys.items.length);
    this.answer.show();
    this.row.build();
    this.heads.build();
    this.matrix.measure();
    this.showChosen();
  }

  showChosen() {
    for (const part of [this.answer, this.row, this.heads]) part.showChosen();
    this.matrix.draw();
    this.showQuery();
  }

  /** Shows where one token looks: the chosen one, or for now the one under the pointer. */
  showQuery(query = this.query) {
    for (const part of [this.row, this.heads, this.matrix]) part.showQuery(query);
  }
}

/** Puts like parts of two models next to each other, so that they are level, or on a phone one above the other. */
function arrange(sheet, panels) {
  const roots = (...names) => names.flatMap((name) => panels.map((panel) => panel[name].root));
  sheet.classList.add(panels.length > 1 ? "two" : "one");
  sheet.querySelector(".answers").replaceChildren(...roots("headline", "answer"));
  sheet.querySelector(".attention").replaceChildren(...roots("row", "heads", "matrix"));
}
