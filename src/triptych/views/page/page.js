// Keeps the settings of the whole page, and writes them to the address with each panel's choice.

const KINDS = { encoder: "Encoder", decoder: "Decoder", cross: "Cross-attention" };
const SWITCHES = ["words", "text", "linked"];

const byId = (id) => document.getElementById(id);
const models = JSON.parse(byId("data").textContent);
const maps = models.flatMap((model) => model.maps);
const kinds = [...new Set(maps.map((map) => map.kind))];
const darkSystem = matchMedia("(prefers-color-scheme: dark)");
/** A notebook's frame has no address of its own. */
const hasAddress = location.protocol !== "about:";
const view = {};
const panels = models.map((model, number) => new Panel(model, number, view, choose));
let isPrinting = false;

// ---- What this input allows

const hasWords = maps.some((map) => [map.queries, map.keys].some((axis) => axis.words.length < axis.tokens.length));
const hasSinks = maps.some((map) => map.sinks.includes(true));
const hasPrefix = maps.some((map) => map.kind === "cross" && map.keys.tokens[0].isControl);
const shapes = models.map((model) => JSON.stringify(model.maps.map((map) => [map.kind, map.layers, map.heads])));
const ALLOWED = { words: hasWords, text: hasSinks, linked: shapes[0] === shapes[1] };
const OPENING = { words: false, text: hasPrefix, linked: ALLOWED.linked };
const sorts = Object.keys(SCORES).filter((name) => maps.some((map) => name in map.scores));

// ---- The address

/** A key for the second model ends in 2. Whatever the address lacks, or gets wrong, keeps its default. */
function readAddress() {
  const given = new URLSearchParams(location.hash.slice(1));
  const among = (name, values, usual) => (values.includes(given.get(name)) ? given.get(name) : usual);
  Object.assign(view, { kind: among("kind", kinds, kinds[0]), sort: among("sort", sorts, "") });
  view.method = among("method", Object.keys(METHOD_NOTES), "");
  for (const name of SWITCHES) view[name] = ALLOWED[name] && among(name, ["0", "1"], `${+OPENING[name]}`) === "1";
  for (const panel of panels) {
    panel.reset();
    const { map, choice } = panel;
    const places = { layer: map.layers, head: range(map.heads), token: range(map.queries.tokens.length) };
    for (const [name, numbers] of Object.entries(places)) {
      const text = given.get(name + (panel.number ? "2" : "")) ?? (view.linked ? given.get(name) : null);
      if (text === "all" && name !== "token" && numbers.length > (name === "layer")) choice[name] = MEAN;
      else if (numbers.map(String).includes(text)) choice[name] = numbers.indexOf(+text);
    }
  }
}

function writeAddress() {
  const entries = maps.length > models.length ? [["kind", view.kind]] : [];
  for (const { map, choice: { layer, head, token }, number } of panels) {
    const own = { layer: layer === MEAN ? "all" : map.layers[layer], head: head === MEAN ? "all" : head, token };
    entries.push(...Object.entries(own).map(([name, value]) => [name + (number ? "2" : ""), value]));
  }
  entries.push(...SWITCHES.filter((name) => view[name] !== OPENING[name]).map((name) => [name, +view[name]]));
  entries.push(...["sort", "method"].filter((name) => view[name]).map((name) => [name, view[name]]));
  try {
    history.replaceState(null, "", `#${new URLSearchParams(entries)}`);
  } catch {
    // A notebook's frame refuses, and so does a browser that is asked too often. The next choice tries again.
  }
}

// ---- Changes

/** Applies a choice in one panel. The other follows to the same place in the text and, if linked, the same head. */
function choose(panel, choice, method) {
  Object.assign(panel.choice, choice);
  const other = panels[1 - panel.number];
  // The queries of a translator's decoder are in its own output, and all others in the input.
  const isInOutput = (each) => each.model.maps.length > 1 && each.map.kind !== "encoder";
  if (other && "token" in choice && isInOutput(other) === isInOutput(panel)) {
    other.choice.token = matchingToken(panel.map.queries.tokens, choice.token, other.map.queries.tokens);
  }
  if (view.linked) Object.assign(other.choice, { layer: panel.choice.layer, head: panel.choice.head });
  view.method = method ?? view.method;
  for (const each of panels) method ? each.showAttribution() : each.showHead();
  byId("said").textContent = "";
  writeAddress();
}

function render() {
  const chosen = document.documentElement.dataset.theme ?? (darkSystem.matches ? "dark" : "light");
  view.theme = isPrinting ? "light" : chosen;
  for (const name of SWITCHES) Object.assign(byId(name), { checked: view[name], hidden: !ALLOWED[name] });
  const sinks = ({ map }) => (map.kind === "decoder" ? ["the first token"] : [...(hasPrefix ? ["the prefix"] : []), "control tokens"]);
  byId("text-name").textContent = `Leave out ${[...new Set(panels.flatMap(sinks))].join(" and ")}`;
  byId("kinds").querySelectorAll("input")[kinds.indexOf(view.kind)].checked = true;
  byId("sort").value = view.sort;
  for (const panel of panels) panel.render();
}

function set(settings) {
  Object.assign(view, settings);
  if (view.linked) Object.assign(panels[1].choice, { layer: panels[0].choice.layer, head: panels[0].choice.head });
  render();
  writeAddress();
}

// ---- Start

document.querySelector("main").append(...panels.map((panel) => panel.root));
byId("kinds").append(...kinds.map((kind) => radio("kind", KINDS[kind], () => set({ kind }))));
byId("kinds").hidden = maps.length === models.length;
byId("sort").append(new Option("layer", ""), ...sorts.map((name) => new Option(SCORES[name][0], name)));
byId("sort").hidden = !sorts.length;
byId("sort").addEventListener("change", (event) => set({ sort: event.target.value }));
for (const name of SWITCHES) byId(name).addEventListener("change", (event) => set({ [name]: event.target.checked }));

byId("link").hidden = !hasAddress;
byId("link").addEventListener("click", async () => {
  writeAddress();
  const isCopied = await navigator.clipboard?.writeText(location.href).then(() => true, () => false);
  const local = location.protocol === "file:" ? " It opens for others once this file is on the web, under its new address." : "";
  byId("said").textContent = isCopied ? `The link to this view is copied.${local}` : `The link to this view is ${location.href}`;
});
byId("save").addEventListener("click", () => savePicture(panels.map((panel) => panel.figure()), "attention"));
byId("theme").addEventListener("click", () => {
  document.documentElement.dataset.theme = view.theme === "dark" ? "light" : "dark";
  render();
});
darkSystem.addEventListener("change", render);
for (const event of ["beforeprint", "afterprint"]) {
  addEventListener(event, () => {
    isPrinting = event === "beforeprint";
    render();
  });
}
addEventListener("hashchange", () => {
  readAddress();
  render();
});

readAddress();
render();
