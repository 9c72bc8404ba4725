// Makes elements, and words the numbers and lists in them.

const byId = (id) => document.getElementById(id);
const percent = (share) => `${(100 * share).toFixed(1)}%`.replace("-", "−");
const listed = (names) => new Intl.ListFormat("en-GB").format(names);

/** The user's text only ever enters the page as text: through these two, `append` or `textContent`. */
function element(tag, className = "", text = "") {
  return Object.assign(document.createElement(tag), { className, textContent: text });
}

function shape(tag, attributes, ...content) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...content);
  return made;
}

function drawing(width, height, label, ...content) {
  const style = { "font-family": "system-ui, sans-serif", "font-size": 11, fill: "currentColor" };
  const box = { width, height, viewBox: `0 0 ${width} ${height}` };
  return shape("svg", { ...box, role: "img", "aria-label": label, ...style }, ...content);
}

/** One model's section of the page, made from the template of that name. */
class Part {
  constructor(name, panel) {
    Object.assign(this, { panel, model: panel.model, view: panel.view });
    this.root = byId(name).content.firstElementChild.cloneNode(true);
    this.root.dataset.model = panel.number;
    this.write(".whose, .model", this.model.name);
  }

  find(selector) {
    return this.root.querySelector(selector);
  }

  write(selector, text) {
    this.find(selector).textContent = text;
  }
}
