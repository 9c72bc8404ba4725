// Reads the stored weights of one kind of attention, by tokens or by words.

/** This value, in place of a layer or head, selects the mean of all. */
const MEAN = -1;
const range = (count) => [...Array(count).keys()];
const sum = (values) => values.reduce((total, value) => total + value, 0);

function decoded(base64) {
  const text = atob(base64);
  const bytes = new Uint8Array(text.length);
  for (let place = 0; place < text.length; place++) bytes[place] = text.charCodeAt(place);
  return bytes;
}

function unpack(map) {
  const root = (byte) => (map.isSigned ? (byte < 128 ? byte : byte - 256) / 127 : byte / 255);
  const weightOf = Float32Array.from(range(256), (byte) => root(byte) * Math.abs(root(byte)));
  return { bytes: decoded(map.weights), halvings: decoded(map.halvings), weightOf };
}

/** Lists the tokens or words along one side. `owners` gives each token's place among them, and `members` the reverse. */
function side(axis, byWords) {
  const [items, owners] = byWords ? [axis.words, axis.owners] : [axis.tokens, range(axis.tokens.length)];
  const members = items.map(() => []);
  owners.forEach((owner, token) => members[owner].push(token));
  return { items, owners, members };
}

/** Tells for each key, as a token or a word, whether it is all control tokens, or the first under a causal mask. */
const sinksAmong = (map, { members }) => members.map((tokens) => tokens.every((token) => map.sinks[token]));

class Weights {
  constructor(map, byWords, isTextOnly) {
    map.stored ??= unpack(map);
    Object.assign(this, { map, isTextOnly, queries: side(map.queries, byWords), keys: side(map.keys, byWords) });
    this.isOmitted = sinksAmong(map, this.keys).map((isSink) => isTextOnly && isSink);
  }

  /** Attention to a word sums its pieces, and attention from it averages them. `omitted` is the share left out. */
  row(layer, head, query) {
    const { map, keys } = this;
    const { bytes, halvings, weightOf } = map.stored;
    const layers = layer === MEAN ? range(map.layers.length) : [layer];
    const heads = head === MEAN ? range(map.heads) : [head];
    const tokens = this.queries.members[query];
    const [values, count] = [new Float32Array(keys.items.length), layers.length * heads.length * tokens.length];
    let omitted = 0;
    for (const l of layers) for (const h of heads) for (const token of tokens) {
      const row = (l * map.heads + h) * map.queries.tokens.length + token;
      const [start, scale] = [row * keys.owners.length, 0.5 ** halvings[row]];
      for (let key = 0; key < keys.owners.length; key++) {
        const weight = weightOf[bytes[start + key]] / count;
        if (!map.sinks[key]) values[keys.owners[key]] += weight * scale;
        else if (this.isTextOnly) omitted += Math.abs(weight);
        else values[keys.owners[key]] += weight;
      }
    }
    if (!this.isTextOnly) return { values, omitted };
    const rest = sum(values.map(Math.abs));
    return { values: values.map((value) => value / (rest || 1)), omitted: omitted / (omitted + rest || 1) };
  }

  /** Shrinks the matrix to `most` cells a side. A cell keeps its largest weight, so a thin diagonal survives. */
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
