// Shows what the model answered, and which words or patches that drew on.

const METHOD_NOTES = {
  attention: "is that layer alone. By then every token holds much of the others, so this can mislead.",
  rollout: "follows attention through all layers. It is the same whichever answer the model gives.",
  relevance: "follows attention through all layers, weighted by how much it raised this answer.",
};
const LONG_HEADLINE = 70;

class Headline extends Part {
  constructor(panel) {
    super("headline", panel);
    const { wording, prediction, cut } = this.model;
    this.write(".prediction-name", wording.prediction);
    this.write("h1", prediction || "This model has no head, so it predicts nothing.");
    this.find("h1").classList.toggle("long", !prediction || prediction.length > LONG_HEADLINE);
    this.write(".cut", cut);
    this.items = this.model.grid ? [] : [{ text: prediction, piece: prediction, gap: "" }];
    this.find(".signs").append(...explained(this.model, this.items));
  }
}

/** It goes by whole words. Sinks such as [CLS] often have the largest share, so they are told apart from the rest. */
class Answer extends Part {
  constructor(panel) {
    super("answer", panel);
    const { attributions, maps, wording } = this.model;
    this.map = maps[0];
    this.words = side(this.map.keys, true);
    const { items, members } = this.words;
    const [first, last] = [items.findIndex((item) => !item.isControl), items.findLastIndex((item) => !item.isControl)];
    this.shown = range(items.length).slice(first, last + 1);
    this.root.hidden = !attributions.length;
    this.items = this.root.hidden ? [] : this.shown.map((word) => items[word]);
    if (this.root.hidden) return;

    this.write("h2", `What ${wording.explained} drew on`);
    const choose = (method) => () => panel.changed(panel, {}, method);
    this.find(".methods").append(...attributions.map((each) => radio("method", each.name, choose(each.method))));
    const holder = this.find(".attribution");
    this.cells = layOut(holder, this.model, this.items);
    if (this.model.grid) holder.prepend(picture(this.model));
    choosable(this.cells, (place) => panel.changed(panel, { token: members[this.shown[place]][0] }));
    this.find(".signs").append(...explained(this.model, this.items, panel.headline.items));
  }

  /** The chosen method, or else the best that this model has. */
  get attribution() {
    const { attributions } = this.model;
    return attributions.find((each) => each.method === this.view.method) ?? attributions.at(-1);
  }

  show() {
    if (this.root.hidden) return;
    const { model, map, words, attribution } = this;
    this.find(".methods").elements[model.attributions.indexOf(attribution)].checked = true;
    const ordinary = attribution.shares.map((share, token) => (map.sinks[token] ? 0 : share));
    const shares = words.members.map((tokens) => sum(tokens.map((token) => ordinary[token])));
    const scale = Scale.upTo(model.grid ? "dark" : this.view.theme, Math.max(...shares) || 1);
    const isSink = sinksAmong(map, words);
    this.shown.forEach((word, place) => {
      const cell = this.cells[place];
      if (isSink[word]) cell.classList.add("aside");
      else scale.fill(cell, shares[word]);
      cell.title = cell.ariaLabel = this.describe(word);
    });
    this.find(".deciding").replaceChildren(...ranking(model, words, shares, scale));
    this.find(".attribution-key").replaceChildren(scale.key("Share in the answer"));

    const note = ` ${METHOD_NOTES[attribution.method]} It is an estimate, and not the model's reasons.`;
    this.find(".method-note").replaceChildren(element("b", "", attribution.name), note);
    const aside = percent(sum(attribution.shares) - sum(ordinary));
    const why = "Heads often rest there, whatever the input.";
    this.write(".set-aside", map.sinks.includes(true) ? `Not shaded or ranked: ${sinkNames(map)}, with ${aside}. ${why}` : "");
    this.showChosen();
  }

  /** A word is marked only once the reader has chosen it, or it would be taken for the one that decided. */
  showChosen() {
    if (this.root.hidden) return;
    const word = this.words.owners[this.panel.choices[this.map.kind].token];
    markChosen(this.cells, this.shown.indexOf(word));
    const hint = `Choose any ${this.model.grid ? "patch" : "word"} for its share.`;
    this.write(".picked", word === undefined ? hint : this.describe(word));
    this.find(".picked").classList.toggle("hint", word === undefined);
  }

  /** Gives a word's share, and that of each of its tokens if it has several. */
  describe(word) {
    const [{ shares }, tokens] = [this.attribution, this.words.members[word]];
    const whole = `${quoted(this.model, this.words.items[word])} has ${percent(sum(tokens.map((token) => shares[token])))}`;
    const pieces = tokens.map((token) => `${this.map.keys.tokens[token].piece} ${percent(shares[token])}`);
    return tokens.length > 1 ? `${whole} (${pieces.join(", ")})` : whole;
  }
}
