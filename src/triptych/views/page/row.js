// Shows one row of the chosen head: where the chosen token looks.

const KIND_NAMES = { encoder: "Encoder self-attention", decoder: "Decoder self-attention", cross: "Cross-attention" };

class Row extends Part {
  constructor(panel) {
    super("row", panel);
    this.find(".queries").addEventListener("pointerleave", () => panel.showQuery());
  }

  build() {
    const { panel, model, view } = this;
    const { queries, keys, isOmitted } = panel.weights;
    const [isCross, unit] = [panel.map.kind === "cross", panel.unit];
    this.keyCells = this.queryCells = layOut(this.find(".queries"), model, queries.items);
    this.find(".keys").replaceChildren();
    this.find(".keys").hidden = !isCross;
    if (isCross) {
      this.keyCells = layOut(this.find(".keys"), model, keys.items);
      this.find(".queries").prepend(element("p", "note side", model.wording.prediction));
      this.find(".keys").prepend(element("p", "note side", "Source"));
    }
    this.keyCells.forEach((cell, place) => cell.classList.toggle("omit", isOmitted[place]));
    choosable(this.queryCells, (place) => panel.chooseQuery(place));
    this.queryCells.forEach((cell, place) => {
      cell.ariaLabel = nameOf(model, queries.items[place]);
      // pointerenter would also fire for a resting pointer when the page changes under it.
      cell.addEventListener("pointermove", (event) => {
        if (event.pointerType === "mouse" && this.shown !== place) panel.showQuery(place);
      });
    });
    this.write(".kind", KIND_NAMES[panel.map.kind] + (unit === "word" ? ", by whole words" : ""));
    this.write(".hint", `Choose a ${unit}${isCross ? " of the translation" : ""} to see where it looks.`);
    const what = panel.map.isSigned ? "Signed share of the weight" : "Share of attention";
    this.find(".key").replaceChildren(panel.scale.key(view.text ? `${what}, among the rest` : what));
    const above = [...panel.headline.items, ...panel.answer.items];
    this.find(".signs").replaceChildren(...explained(model, [...queries.items, ...keys.items], above));
    // The list keeps its height, so that nothing jumps as the pointer moves over tokens with few keys.
    this.find(".strongest").style.minHeight = `${29 * Math.min(RANKED, keys.items.length)}px`;
  }

  showChosen() {
    const { choice, query } = this.panel;
    this.write(".chosen", this.panel.headName(choice));
    markChosen(this.queryCells, query);
    this.write(".unmatched", choice.unmatched ? `${choice.unmatched} has no counterpart here, so this choice stays.` : "");
  }

  showQuery(query) {
    const { panel, model } = this;
    const { weights, choice, scale, map } = panel;
    const { values, omitted } = weights.row(choice.layer, choice.head, query);
    this.shown = query;
    this.keyCells.forEach((cell, key) => scale.fill(cell, values[key]));
    this.queryCells.forEach((cell, place) => cell.classList.toggle("pointed", place === query && place !== panel.query));
    const position = positionOf(weights.queries, query);
    this.write(".query", `${quoted(model, weights.queries.items[query])}${position && ` (${position})`} looks at`);
    this.find(".strongest").replaceChildren(...ranking(model, weights.keys, values, scale));
    const note = `Left out: ${sinkNames(map)}, with ${percent(omitted)}. These are shares of the rest.`;
    this.write(".omitted", this.view.text && map.sinks.includes(true) ? note : "");
  }
}
