// Shows the input as running text or as an image, ranks its parts, and explains the signs in it.

const RANKED = 6;
const SHORT_TEXT = 40;

const isPatch = (model, item) => Boolean(model.grid) && !item.isControl;
const nameOf = (model, item) => (isPatch(model, item) ? `patch ${item.text}` : item.text);
const quoted = (model, item) => (model.grid ? nameOf(model, item) : `“${item.text}”`);

function picture(model) {
  const box = element("div", "picture");
  box.style.backgroundImage = `url(${model.image})`;
  box.style.gridTemplateColumns = `repeat(${model.grid[1]}, 1fr)`;
  // The browser's smoothing would blur a small image's few pixels.
  if (model.imageSize < 100) box.style.imageRendering = "pixelated";
  return box;
}

/** Fills `holder` with running text or with the image, and returns one cell for each item. */
function layOut(holder, model, items) {
  const text = Object.assign(element("div", items.length > SHORT_TEXT ? "text" : "text short"), { dir: "auto" });
  const image = model.grid && picture(model);
  const cells = items.map((item, place) => {
    if (isPatch(model, item)) return image.appendChild(element("div", "patch"));
    const cell = element("span", item.isControl ? "token control" : "token", item.piece);
    // With a direction of its own, [CLS] does not turn a Hebrew or Arabic line round.
    if (item.isControl) cell.dir = "ltr";
    const gap = item.gap || (items[place - 1]?.isControl && !item.isControl ? " " : "");
    text.append(place ? gap : "", cell, item.text.includes("↵") ? "\n" : "");
    return cell;
  });
  holder.replaceChildren(...[text.childElementCount && text, image].filter(Boolean));
  return cells;
}

/** Cuts one patch out of the image. */
function crop(model, item) {
  const [[rows, columns], [row, column]] = [model.grid, item.text.split(",").map(Number)];
  const box = element("span", "crop");
  box.style.backgroundImage = `url(${model.image})`;
  box.style.backgroundSize = `${100 * columns}% ${100 * rows}%`;
  box.style.backgroundPosition = `${(100 * column) / (columns - 1 || 1)}% ${(100 * row) / (rows - 1 || 1)}%`;
  return box;
}

/** Gives a token's position if its text occurs more than once, and so does not tell which is meant. */
function positionOf({ items, members }, place) {
  const isRepeated = items.some((item, other) => other !== place && item.text === items[place].text);
  return isRepeated ? `position ${members[place][0]}` : "";
}

const largestFirst = (values) => range(values.length).sort((a, b) => Math.abs(values[b]) - Math.abs(values[a]));

/** Lists the largest of `values`, which has a number for each item along `side`. */
function ranking(model, side, values, scale) {
  const order = largestFirst(values).filter((place) => values[place]);
  return order.slice(0, RANKED).map((place) => {
    const [item, line] = [side.items[place], element("li")];
    const [name, track, amount] = ["name", "track", "amount"].map((part) => element("span", part));
    const isPunctuation = /^\p{P}+$/u.test(item.text);
    name.append(element("bdi", "", (isPunctuation ? quoted : nameOf)(model, item)), element("span", "place", positionOf(side, place)));
    track.append(amount);
    amount.style.width = percent(Math.abs(values[place] / values[order[0]]));
    scale.fill(amount, values[place]);
    line.dataset.token = side.members[place][0];
    if (isPatch(model, item)) line.append(crop(model, item));
    line.append(name, element("span", "share", percent(values[place])), track);
    return line;
  });
}

const control = (name) => (item) => item.isControl && item.text === name;
const holding = (sign) => (item) => item.piece.includes(sign) && !item.isControl;
const SIGNS = [
  ["<unk>", holding("<unk>"), "marks text that the vocabulary lacks, so the model cannot read or write it."],
  ["·", (item) => item.piece === "·" && item.text !== "·", "is a further token of the character before it."],
  ["␣", holding("␣"), "is a space with a token of its own."],
  ["↵", holding("↵"), "is a line break."],
  ["⇥", holding("⇥"), "is a tab."],
  ["<U+…>", holding("<U+"), "is an invisible character, by its code."],
  ["…", (item) => item.gap.includes("…"), "stands for text that the model does not read."],
  ["[CLS]", control("[CLS]"), "is added before the input."],
  ["[SEP]", control("[SEP]"), "is added after a text."],
  ["<s>", control("<s>"), "marks the start."],
  ["</s>", control("</s>"), "marks the end."],
  ["[R0]", control("[R0]"), "is a register: a spare token that holds no patch."],
  ["patch 0,1", (item, model) => isPatch(model, item), "is in row 0 and column 1, counted from the top left."],
];

/** Explains the signs in `items`, as the terms of a list. Those in the items `above` are explained there. */
function explained(model, items, above = []) {
  const has = (some, isIn) => some.some((item) => isIn(item, model));
  const signs = SIGNS.filter(([, isIn]) => has(items, isIn) && !has(above, isIn));
  return signs.flatMap(([sign, , meaning]) => [element("dt", "", sign), element("dd", "", meaning), " "]);
}

/** Names the keys that are set aside as sinks, as in "[CLS] and [SEP]". */
function sinkNames(map) {
  const names = map.keys.tokens.flatMap((item, token) => {
    if (!map.sinks[token]) return [];
    if (!item.isControl) return [`the first token (“${item.text}”)`];
    return [/^(\[\w+\]|<\/?s>)$/.test(item.text) ? item.text : "the prefix"];
  });
  return listed([...new Set(names)]);
}
