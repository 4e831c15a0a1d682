// Numbers as text, charts and tables. Whatever the server sends is only ever set as text.
"use strict";

const CHART_SECONDS = { least: 15, most: 120 }; // a chart widens as its history grows

const format = {
  number: (value, digits = 0) =>
    Number.isFinite(value) ? value.toLocaleString("en", { maximumFractionDigits: digits }) : "–",
  with: (value, digits, unit) => (Number.isFinite(value) ? format.number(value, digits) + unit : "–"),
  rate: (value) => format.number(value, value < 10 ? 1 : 0),
  share: (value) => format.with(100 * value, 0, "%"),
  age: (value) => (value < 120 ? format.with(value, 0, " s") : format.with(value / 60, 0, " min")),
  seconds: (value) =>
    value >= 1 ? format.with(value, 1, " s") : format.with(1000 * value, value < 0.01 ? 1 : 0, " ms"),
};

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

function svgElement(tag, attributes) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

// Leaves unchanged content alone, so that a selection or a screen reader's place survives.
function show(node, ...content) {
  const fresh = node.cloneNode();
  fresh.append(...content);
  if (!fresh.isEqualNode(node)) node.replaceChildren(...fresh.childNodes);
}

function bar(...shares) {
  const parts = shares.map(() => element("span"));
  parts.forEach((part, at) => (part.style.width = `${Math.round(100 * (shares[at] || 0))}%`));
  return element("div", "bar", ...parts);
}

class Chart {
  #points = []; // each {time, value, tail}

  constructor(figure, formatted) {
    this.formatted = formatted;
    this.value = element("div", "value");
    this.aside = element("div", "aside");
    this.span = element("span");
    this.peak = element("span");
    [this.area, this.tail, this.line] = ["area", "tail", "line"].map((name) =>
      svgElement("path", { class: name }),
    );
    const shape = { viewBox: "0 0 100 100", preserveAspectRatio: "none" };
    const svg = svgElement("svg", { ...shape, "aria-hidden": true });
    svg.append(this.area, this.tail, this.line);
    const axis = element("div", "axis", this.span, this.peak);
    figure.append(this.value, this.aside, svg, axis);
  }

  // `tail` is a second, thinner line. NaN leaves a gap.
  add(time, value, aside, tail = NaN) {
    this.#points = this.#points.filter((point) => time - point.time <= CHART_SECONDS.most);
    this.#points.push({ time, value, tail });
    const span = Math.max(CHART_SECONDS.least, time - this.#points[0].time);
    const peak = Math.max(...this.#points.flatMap((p) => [p.value, p.tail]).filter(Number.isFinite));
    const runs = (series) => {
      const found = [[]];
      for (const point of this.#points) {
        const x = 100 - (100 * (time - point.time)) / span;
        const y = 98 - (88 * point[series]) / (peak || 1);
        if (Number.isFinite(y)) found.at(-1).push([x, y]);
        else found.push([]);
      }
      return found.filter((run) => run.length);
    };
    const line = (run) => `M${run[0]}L${run.join(" ")}`;
    const area = (run) => `${line(run)}V100H${run[0][0]}Z`;
    this.area.setAttribute("d", runs("value").map(area).join(""));
    this.line.setAttribute("d", runs("value").map(line).join(""));
    this.tail.setAttribute("d", runs("tail").map(line).join(""));
    show(this.value, this.formatted(value));
    show(this.aside, aside);
    show(this.span, `last ${format.number(span)} s`);
    show(this.peak, peak > 0 ? `peak ${this.formatted(peak)}` : "");
  }
}

// Each column is [title, class, a function from an item to the cell's content].
function fillTable(table, columns, items) {
  const titles = columns.map(([title, className]) => element("th", className, title));
  titles.forEach((title) => (title.scope = "col"));
  show(table.createTHead(), element("tr", "", ...titles));
  const body = table.tBodies[0] ?? table.createTBody();
  while (body.rows.length > items.length) body.deleteRow(-1);
  items.forEach((item, index) => {
    const row = body.rows[index] ?? body.insertRow();
    columns.forEach(([title, className, content], at) => {
      const cell = row.cells[at] ?? row.appendChild(element(at ? "td" : "th", className));
      if (at) cell.dataset.label = title;
      else cell.scope = "row";
      show(cell, ...[content(item)].flat());
    });
  });
}
