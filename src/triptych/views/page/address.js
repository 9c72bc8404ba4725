// Reads the view from the address, and writes it there. A key for the second model ends in 2.

const suffix = (panel) => (panel.number ? "2" : "");

/** Whatever the address lacks, or gets wrong, keeps its default. `options` lists the values that each setting can have. */
function readAddress(view, panels, options, opening) {
  const given = new URLSearchParams(location.hash.slice(1));
  for (const [name, values] of Object.entries(options)) {
    view[name] = values.find((value) => written(value) === given.get(name)) ?? opening[name];
  }
  for (const panel of panels) {
    panel.reset();
    const { map, choice } = panel;
    const places = { layer: map.layers, head: range(map.heads), token: range(map.queries.tokens.length) };
    for (const [name, numbers] of Object.entries(places)) {
      const isShared = view.linked && name !== "token";
      const text = given.get(name + suffix(panel)) ?? (isShared ? given.get(name) : null);
      const hasMean = name === "head" || (name === "layer" && numbers.length > 1);
      if (text === "all" && hasMean) choice[name] = MEAN;
      else if (numbers.map(String).includes(text)) choice[name] = numbers.indexOf(+text);
    }
  }
  const [first, second] = panels;
  if (second?.choice.token === null && first.choice.token !== null) second.follow(first);
}

function written(value) {
  return typeof value === "boolean" ? String(+value) : value;
}

function writeAddress(view, panels, opening) {
  const entries = new URLSearchParams();
  for (const panel of panels) {
    const { layer, head, token } = panel.choice;
    entries.set(`layer${suffix(panel)}`, layer === MEAN ? "all" : panel.map.layers[layer]);
    entries.set(`head${suffix(panel)}`, head === MEAN ? "all" : head);
    if (token !== null) entries.set(`token${suffix(panel)}`, token);
  }
  for (const [name, value] of Object.entries(opening)) {
    if (view[name] !== value) entries.set(name, written(view[name]));
  }
  try {
    history.replaceState(null, "", `#${entries}`);
  } catch {
    // A notebook's frame refuses, and so does a browser that is asked too often. The next choice tries again.
  }
}
