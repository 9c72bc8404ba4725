// Shows one model's part of the page: its heads, the chosen head on the input, and its attributions.

const METHOD_NOTES = {
  attention: "The last layer alone. By then every token holds much of the others, so this can mislead.",
  rollout: "Attention followed through all layers. It is the same whichever answer the model gives.",
  relevance: "Attention through all layers, weighted by how much it raised this answer.",
};
const SCORES = {
  induction: ["induction", "Weight on the token after a token's earlier copy, measured on repeated random tokens."],
  previous_token: ["previous token", "Weight on the token before, measured on repeated random tokens."],
  duplicate_token: ["duplicate token", "Weight on a token's earlier copy, measured on repeated random tokens."],
  direct_share: ["direct share", "What each head adds directly to the logit of the answer."],
  entropy: ["entropy", "In nats, on this input. The most focused heads come first."],
};
const STRONGEST = 6;
const THUMBNAIL_CELLS = 48;
const MATRIX_CELLS = 600;

function radio(group, name, choose) {
  const input = Object.assign(element("input"), { type: "radio", name: group });
  input.addEventListener("change", choose);
  const label = Object.assign(element("label"), { title: name });
  label.append(input, name);
  return label;
}

/** Finds the cell in the next line above or below that is nearest to this one. */
function inNextLine(cells, place, direction) {
  const box = (n) => cells[n].getClientRects()[0];
  const isOffLine = (n, from) => Math.abs(box(n).top - box(from).top) > box(from).height / 2;
  const distance = (n) => Math.abs(box(n).left + box(n).width / 2 - box(place).left - box(place).width / 2);
  let first = place;
  while (cells[first] && !isOffLine(first, place)) first += direction;
  let best = first;
  for (let n = first; cells[n] && !isOffLine(n, first); n += direction) if (distance(n) < distance(best)) best = n;
  return best;
}

/** Makes the cells one stop for Tab, among which a click or an arrow key chooses. */
function choosable(cells, choose) {
  cells.forEach((cell, place) => {
    Object.assign(cell, { role: "radio", tabIndex: -1 });
    cell.addEventListener("click", () => choose(place));
    cell.addEventListener("keydown", (event) => {
      const forward = getComputedStyle(cell).direction === "rtl" ? -1 : 1;
      const move = {
        ArrowRight: () => place + forward,
        ArrowLeft: () => place - forward,
        ArrowDown: () => inNextLine(cells, place, 1),
        ArrowUp: () => inNextLine(cells, place, -1),
        Home: () => 0,
        End: () => cells.length - 1,
      }[event.key];
      if (!move || event.altKey || event.ctrlKey || event.metaKey) return;
      event.preventDefault();
      const next = move();
      if (!cells[next]) return;
      choose(next);
      cells[next].focus();
    });
  });
}

/** If none is chosen, Tab still stops at the first. */
function markChosen(cells, chosen) {
  cells.forEach((cell, place) => {
    Object.assign(cell, { ariaChecked: String(place === chosen), tabIndex: place === Math.max(0, chosen) ? 0 : -1 });
  });
}

class Panel {
  /** `view` holds the settings of the whole page, and `changed` is told of each choice that is made here. */
  constructor(model, number, view, changed) {
    Object.assign(this, { model, number, view, changed });
    this.root = document.getElementById("panel").content.firstElementChild.cloneNode(true);
    this.part(".model").textContent = model.name;
    this.part(".prediction-name").textContent = model.wording.prediction;
    this.part("h1").textContent = model.prediction || "This model has no head, so it predicts nothing.";
    this.part(".cut").textContent = model.cut;
    this.part(".whole").hidden = !model.attributions.length;
    this.part(".whole h2").textContent = `What ${model.wording.explained} drew on`;
    this.part(".queries").addEventListener("pointerleave", () => this.showQuery());
    this.reset();
  }

  part(selector) {
    return this.root.querySelector(selector);
  }

  /** Each kind of attention keeps its own choice. `layer` counts the kept layers, and `token` is never a word. */
  reset() {
    const opening = ({ kind, layers, queries }) => ({
      layer: kind === "cross" && layers.length > 1 ? MEAN : layers.length - 1,
      head: MEAN,
      token: kind === "decoder" ? queries.tokens.length - 1 : 0,
    });
    this.choices = Object.fromEntries(this.model.maps.map((map) => [map.kind, opening(map)]));
  }

  get map() {
    return this.model.maps.find((map) => map.kind === this.view.kind) ?? this.model.maps[0];
  }

  get choice() {
    return this.choices[this.map.kind];
  }

  get query() {
    return this.weights.queries.owners[this.choice.token];
  }

  headName({ layer, head }) {
    const where = layer === MEAN ? "Mean of layers" : `Layer ${this.map.layers[layer]}`;
    return `${where}, ${head === MEAN ? "mean of heads" : `head ${head}`}`;
  }

  nameOf(item) {
    return this.model.grid && !item.isControl ? `patch ${item.text}` : item.text;
  }

  /** An image is always shaded from dark to bright. */
  scaleFor(theme) {
    return Scale.ofWeights(this.model.grid ? "dark" : theme, this.map.isSigned, this.weights.keys.items.length);
  }

  get caption() {
    const what = this.map.isSigned ? "Signed share of the weight" : "Share of attention";
    return this.view.text ? `${what}, among the rest` : what;
  }

  picture() {
    const box = element("div", "picture");
    box.style.backgroundImage = `url(${this.model.image})`;
    box.style.gridTemplateColumns = `repeat(${this.model.grid[1]}, 1fr)`;
    return box;
  }

  /** Fills `holder` with running text or with the image, and returns one cell for each item. */
  layOut(holder, items) {
    const text = Object.assign(element("div", "text"), { dir: "auto" });
    const image = this.model.grid && this.picture();
    const cells = items.map((item, place) => {
      if (image && !item.isControl) return image.appendChild(element("div", "patch"));
      const cell = element("span", item.isControl ? "token control" : "token", item.piece);
      const gap = item.gap || (items[place - 1]?.isControl && !item.isControl ? " " : "");
      text.append(place ? gap : "", cell, item.text.includes("↵") ? "\n" : "");
      return cell;
    });
    holder.replaceChildren(...[text.childElementCount && text, image].filter(Boolean));
    return cells;
  }

  /** Builds everything anew, as a change of the page's settings needs. */
  render() {
    const { map, view, model } = this;
    this.weights = new Weights(map, view.words, view.text);
    this.scale = this.scaleFor(view.theme);
    const { queries, keys, isOmitted } = this.weights;
    this.keyCells = this.queryCells = this.layOut(this.part(".queries"), queries.items);
    this.part(".keys").hidden = map.kind !== "cross";
    if (map.kind === "cross") this.keyCells = this.layOut(this.part(".keys"), keys.items);
    else this.part(".keys").replaceChildren();
    this.keyCells.forEach((cell, place) => cell.classList.toggle("omit", isOmitted[place]));
    choosable(this.queryCells, (place) => this.changed(this, { token: queries.members[place][0] }));
    this.queryCells.forEach((cell, place) => {
      cell.ariaLabel = this.nameOf(queries.items[place]);
      // pointerenter would also fire for a resting pointer when the page changes under it.
      cell.addEventListener("pointermove", (event) => {
        if (event.pointerType === "mouse" && this.shown !== place) this.showQuery(place);
      });
    });
    const what = model.grid ? "patch" : `${view.words ? "word" : "token"}${map.kind === "cross" ? " of the translation" : ""}`;
    this.part(".hint").textContent = `Point at a ${what} to see where it looks. A click or the arrow keys choose it.`;
    this.part(".key").replaceChildren(this.scale.key(this.caption));
    this.buildOverview();
    this.buildMethods();
    this.showHead();
  }

  buildOverview() {
    const { map } = this;
    const [scores, overview] = [map.scores[this.view.sort], this.part(".overview")];
    const layers = [...range(map.layers.length), ...(scores || map.layers.length < 2 ? [] : [MEAN])];
    const heads = [...range(map.heads), ...(scores ? [] : [MEAN])];
    this.heads = layers.flatMap((layer) => heads.map((head) => ({ layer, head, score: scores?.[layer * map.heads + head] })));
    if (scores) this.heads.sort((a, b) => (this.view.sort === "entropy" ? 1 : -1) * (a.score - b.score));
    for (const each of this.heads) {
      const name = this.headName(each);
      each.cell = Object.assign(element("div", "head"), { title: name, ariaLabel: name });
      each.cell.append((each.canvas = element("canvas")));
      if (scores) each.cell.append(element("b", "", `${map.layers[each.layer]}.${each.head}`), `\n${(+each.score.toFixed(2)).toFixed(2)}`);
      if (!this.model.grid) this.scale.paint(each.canvas, this.weights.matrix(each.layer, each.head, THUMBNAIL_CELLS));
    }
    const cells = this.heads.map((each) => each.cell);
    choosable(cells, (place) => this.changed(this, { layer: this.heads[place].layer, head: this.heads[place].head }));
    this.part(".order").textContent = scores ? SCORES[this.view.sort][1] : "A row for each layer, and a column for each head.";
    overview.classList.toggle("sorted", Boolean(scores));
    overview.style.gridTemplateColumns = scores ? "repeat(auto-fill, minmax(40px, 1fr))" : `max-content repeat(${heads.length}, minmax(0, 80px))`;
    const every = Math.ceil(map.heads / 16);
    const top = heads.map((head) => element("span", "axis", head === MEAN ? "all" : head % every ? "" : head));
    const rows = layers.flatMap((layer, row) => [
      element("span", "axis layer", layer === MEAN ? "all" : map.layers[layer]),
      ...cells.slice(row * heads.length, (row + 1) * heads.length),
    ]);
    overview.replaceChildren(...(scores ? cells : [element("span"), ...top, ...rows]));
  }

  labelledMatrix(scale) {
    const { queries, keys } = this.weights;
    const cells = this.weights.matrix(this.choice.layer, this.choice.head, MATRIX_CELLS);
    return labelledMatrix(scale, cells, queries.items, keys.items);
  }

  /** Arranges a row of an image's weights in the grid of its patches. */
  patches(layer, head, query) {
    const [height, width] = this.model.grid;
    return { values: this.weights.row(layer, head, query).values.subarray(-height * width), height, width };
  }

  showHead() {
    const { layer, head } = this.choice;
    this.part(".chosen").textContent = this.headName(this.choice);
    const chosen = this.heads.findIndex((each) => each.layer === layer && each.head === head);
    markChosen(this.heads.map((each) => each.cell), chosen);
    markChosen(this.queryCells, this.query);
    if (!this.model.grid) {
      this.matrix = this.labelledMatrix(this.scale);
      this.marker = shape("rect", { ...this.matrix.box, height: this.matrix.tall, style: "fill: none; stroke: var(--mark)" });
      this.matrix.svg.append(this.marker);
      this.part(".matrix").replaceChildren(this.matrix.svg);
    }
    this.showQuery();
  }

  /** Shows where one token looks: the chosen one, or for now the one under the pointer. */
  showQuery(query = this.query) {
    const { keys } = this.weights;
    const { values, omitted } = this.weights.row(this.choice.layer, this.choice.head, query);
    this.shown = query;
    this.keyCells.forEach((cell, key) => this.scale.fill(cell, values[key]));
    this.queryCells.forEach((cell, place) => cell.classList.toggle("pointed", place === query && place !== this.query));
    this.part(".query").textContent = `${this.queryName(query)} looks at`;
    const order = range(values.length).filter((key) => values[key]).sort((a, b) => Math.abs(values[b]) - Math.abs(values[a]));
    this.part(".strongest").replaceChildren(...order.slice(0, STRONGEST).map((key) => {
      const [item, amount] = [element("li"), element("span", "amount")];
      amount.style.width = percent(Math.abs(values[key] / values[order[0]]));
      this.scale.fill(amount, values[key]);
      const [place, name] = [element("span", "place", keys.members[key][0]), element("span", "name", this.nameOf(keys.items[key]))];
      item.append(place, name, amount, element("span", "share", percent(values[key])));
      return item;
    }));
    this.part(".omitted").textContent = this.view.text ? `What is left out takes ${percent(omitted)}. These are shares of the rest.` : "";
    this.marker?.setAttribute("y", this.matrix.box.y + query * this.matrix.tall);
    // An image's matrix says little, so its thumbnails follow the query.
    for (const { canvas, layer, head } of this.model.grid ? this.heads : []) this.scale.paint(canvas, this.patches(layer, head, query));
  }

  queryName(query) {
    const item = this.weights.queries.items[query];
    return this.model.grid ? this.nameOf(item) : `“${item.text}” (${this.weights.queries.members[query][0]})`;
  }

  buildMethods() {
    const { attributions } = this.model;
    const choose = (each) => () => this.changed(this, {}, each.method);
    this.part(".methods").replaceChildren(...attributions.map((each) => radio(`method${this.number}`, each.name, choose(each))));
    this.showAttribution();
  }

  /** Control tokens often have the largest share. They are left out of the scale, or all else would be blank. */
  showAttribution() {
    const { attributions, grid } = this.model;
    const chosen = attributions.find((each) => each.method === this.view.method) ?? attributions.at(-1);
    if (!chosen) return;
    this.part(".methods").querySelectorAll("input")[attributions.indexOf(chosen)].checked = true;
    const [holder, map] = [this.part(".attribution"), this.model.maps[0]];
    const { items, members } = side(map.keys, this.view.words);
    const shares = members.map((tokens) => sum(tokens.map((token) => chosen.shares[token])));
    const isSink = sinksAmong(map, { members });
    const top = Math.max(...shares.filter((_, place) => !isSink[place]), 0) || 1;
    const scale = Scale.upTo(grid ? "dark" : this.view.theme, top);
    this.layOut(holder, items).forEach((cell, place) => {
      scale.fill(cell, shares[place]);
      cell.title = percent(shares[place]);
    });
    if (grid) holder.replaceChildren(this.picture(), holder.lastElementChild);
    const isCapped = items.some((_, place) => shares[place] > top);
    this.part(".attribution-key").replaceChildren(scale.key(`Share in the answer${isCapped ? ", capped at the right" : ""}`));
    this.part(".method-note").textContent = `${METHOD_NOTES[chosen.method]} It is an estimate, and not the model's reasons.`;
  }

  /** Returns the lines and drawings of the saved picture. */
  figure() {
    const [scale, { layer, head }] = [this.scaleFor("light"), this.choice];
    const title = [this.model.name, `${KINDS[this.map.kind]}: ${this.headName(this.choice).toLowerCase()}`].filter(Boolean);
    const body = this.model.grid
      ? [`Where ${this.queryName(this.query)} looks`, shadedImage(scale, this.patches(layer, head, this.query), this.model.image)]
      : [this.labelledMatrix(scale).svg];
    return [...title, ...body, scale.key(this.caption)];
  }
}
