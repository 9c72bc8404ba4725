// The stored weights of one kind of attention, by tokens or by words.

/** In place of a layer or head, the mean of all. */
const MEAN = -1;
const range = (count) => [...Array(count).keys()];
const sum = (values) => values.reduce((total, value) => total + value, 0);

function unpack(map) {
  const text = atob(map.weights);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  const root = (byte) => (map.isSigned ? (byte < 128 ? byte : byte - 256) / 127 : byte / 255);
  return { bytes, weightOf: Float32Array.from(range(256), (byte) => root(byte) * Math.abs(root(byte))) };
}

/** The tokens or words along one side. `owners` gives each token's place among them, and `members` the reverse. */
function side(axis, byWords) {
  const [items, owners] = byWords ? [axis.words, axis.owners] : [axis.tokens, range(axis.tokens.length)];
  const members = items.map(() => []);
  owners.forEach((owner, token) => members[owner].push(token));
  return { items, owners, members };
}

/** Attention often rests on control tokens and, under a causal mask, on the first. */
const isSink = (map, item, place) => item.isControl || (map.kind === "decoder" && place === 0);

class Weights {
  constructor(map, byWords, isTextOnly) {
    map.stored ??= unpack(map);
    Object.assign(this, { map, isTextOnly, queries: side(map.queries, byWords), keys: side(map.keys, byWords) });
    this.isOmitted = this.keys.items.map((item, place) => isTextOnly && isSink(map, item, place));
  }

  /** To a word it is the sum over its pieces, and from a word their mean. `omitted` is the share left out. */
  row(layer, head, query) {
    const { map, keys } = this;
    const { bytes, weightOf } = map.stored;
    const layers = layer === MEAN ? range(map.layers.length) : [layer];
    const heads = head === MEAN ? range(map.heads) : [head];
    const tokens = this.queries.members[query];
    const [values, count] = [new Float32Array(keys.items.length), layers.length * heads.length * tokens.length];
    for (const l of layers) for (const h of heads) for (const token of tokens) {
      const start = ((l * map.heads + h) * map.queries.tokens.length + token) * keys.owners.length;
      for (let key = 0; key < keys.owners.length; key++) values[keys.owners[key]] += weightOf[bytes[start + key]] / count;
    }
    if (!this.isTextOnly) return { values, omitted: 0 };
    const kept = values.map((value, key) => (this.isOmitted[key] ? 0 : value));
    const [rest, whole] = [kept, values].map((each) => sum(each.map(Math.abs)));
    return { values: kept.map((value) => value / (rest || 1)), omitted: 1 - rest / (whole || 1) };
  }

  /** Shrunk to at most `most` cells a side. A cell keeps its largest weight, so that a thin diagonal survives. */
  matrix(layer, head, most) {
    const [rows, columns] = [this.queries.items.length, this.keys.items.length];
    const [height, width] = [Math.min(most, rows), Math.min(most, columns)];
    const values = new Float32Array(height * width);
    for (let query = 0; query < rows; query++) {
      const top = Math.floor((query * height) / rows) * width;
      this.row(layer, head, query).values.forEach((weight, key) => {
        const cell = top + Math.floor((key * width) / columns);
        if (Math.abs(weight) > Math.abs(values[cell])) values[cell] = weight;
      });
    }
    return { values, width, height };
  }
}

/** The token of another model that covers the same place in the text. */
function matchingToken(tokens, token, others) {
  if (tokens.length === others.length && tokens.every((each, place) => each.text === others[place].text)) return token;
  if (tokens[token].isControl) return token < tokens.length / 2 ? 0 : others.length - 1;
  let letters = sum(tokens.slice(0, token).map((each) => each.letters));
  const found = others.findIndex((each) => (letters -= each.letters) < 0);
  return found < 0 ? others.length - 1 : found;
}
