"use strict";
// Everything from `report` may be the user's text. It enters the document through textContent alone.

const report = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);

// What is on show. `chosen` is the line that was clicked: anything with `places`, and perhaps `values`.
const view = { fn: null, version: null, program: null, pass: 0, file: -1, operation: null, chosen: null };
// For each pane of code, its lines that are linked to something: [{ node, item }].
const panes = { source: [], trace: [], kernel: [] };

// ----- Small parts

function element(tag, className = "", text = "") {
  const node = document.createElement(tag);
  node.className = className;
  node.textContent = text;
  return node;
}

const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (numbers) => numbers.reduce((a, b) => Math.max(a, b), 0);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const linesOf = (pass) => (pass?.lines ?? []).map((number) => report.lines[number]);
const baseName = (path) => path.split(/[\\/]/).pop();

function scaled(amount, step, units) {
  const power = Math.max(0, Math.min(units.length - 1, Math.floor(Math.log(amount) / Math.log(step))));
  const value = amount / step ** power;
  return `${value.toFixed(value >= 100 || !value ? 0 : value >= 10 ? 1 : 2)} ${units[power]}`;
}
const duration = (seconds) => scaled(seconds * 1e6, 1000, ["µs", "ms", "s"]);
const bytes = (count) => (count < 1024 ? `${count} B` : scaled(count, 1024, ["B", "KiB", "MiB", "GiB"]));

function fillSelect(id, labels, selected) {
  byId(id).replaceChildren(...labels.map((label) => element("option", "", label)));
  byId(id).selectedIndex = selected;
  byId(id).hidden = !labels.length;
}

function meterRow(tag, name, seconds, most) {
  const [row, meter] = [element(tag, "row"), element("span", "meter")];
  meter.style.width = `${(100 * seconds) / most}%`;
  row.append(element("span", "name", name), meter, element("span", "amount", duration(seconds)));
  row.title = name;
  return row;
}

// ----- Code

const KEYWORDS = "and|as|class|const|def|del|elif|else|for|from|if|import|in|is|lambda|not|or|return|static|while|with";
const tokensWith = (comment) =>
  new RegExp(
    `(?<comment>${comment}.*)|(?<string>"[^"]*"|'[^']*')|(?<keyword>\\b(?:${KEYWORDS})\\b)` +
      "|(?<number>\\b\\d[\\w.]*)|(?<call>\\b[A-Za-z_]\\w*(?=\\())",
    "g",
  );
const [PYTHON, C] = [tokensWith("#"), tokensWith("//")];

function coloured(text, tokens) {
  const node = element("span", "text");
  let done = 0;
  for (const match of text.matchAll(tokens)) {
    const kind = Object.keys(match.groups).find((name) => match.groups[name] !== undefined);
    node.append(text.slice(done, match.index), element("span", kind, match[0]));
    done = match.index + match[0].length;
  }
  node.append(text.slice(done));
  return node;
}

// Each of `lines` is { text, gutter, item, generated }, with an item only if the line is linked.
function showCode(id, lines, otherwise, tokens = PYTHON) {
  const block = element("div");
  panes[id] = [];
  for (const { text, gutter, item, generated } of lines) {
    const node = element("div", `line${item ? " live" : ""}${generated ? " generated" : ""}`);
    const indent = text.match(/^\s*/)[0];
    node.append(element("span", "gutter", gutter), element("span", "indent", indent));
    node.append(coloured(text.slice(indent.length), tokens));
    node.classList.toggle("minor", id === "trace" && /^\s*del /.test(text));
    block.append(node);
    if (item) {
      panes[id].push({ node, item });
      node.onclick = () => getSelection().isCollapsed && choose(item, id);
      node.onmouseenter = () => mark("hovered", item);
      node.onmouseleave = () => mark("hovered", null);
    }
  }
  byId(id).replaceChildren(lines.length ? block : element("p", "empty", otherwise));
  byId(id).scrollTo(0, 0);
}

// ----- Links

const overlap = (a, b) => Boolean(a && b && a.some((x) => b.includes(x)));

// The entries that make the same values. Passes rename some, and then the same source line must do.
function linked(entries, item, itemOf = (entry) => entry) {
  const exact = entries.filter((entry) => itemOf(entry) === item || overlap(item.values, itemOf(entry).values));
  return exact.length ? exact : entries.filter((entry) => overlap(item.places, itemOf(entry).places));
}

function mark(className, item) {
  for (const entries of Object.values(panes)) {
    const marked = new Set(item ? linked(entries, item, (entry) => entry.item) : []);
    for (const entry of entries) entry.node.classList.toggle(className, marked.has(entry));
  }
}

function reveal(pane, node) {
  if (!node) return;
  const [inner, outer] = [node.getBoundingClientRect(), pane.getBoundingClientRect()];
  if (inner.top < outer.top || inner.bottom > outer.bottom - 18) {
    pane.scrollTop += inner.top - outer.top - outer.height / 3;
  }
}

function operationFor(item) {
  const operations = view.program?.operations ?? [];
  if (item.operation !== undefined) return operations[item.operation];
  const found = linked(operations, item);
  return found.includes(view.operation) ? view.operation : (found.find((op) => op.generated) ?? found[0] ?? null);
}

// `from` is the pane that was clicked, which stays where it is.
function choose(item, from) {
  view.chosen = item;
  const files = (item.places ?? []).map((place) => parseInt(place));
  if (files.length && !files.includes(view.file)) showSource(files.at(-1));
  if (from !== "kernel") showOperation(operationFor(item));
  mark("linked", item);
  for (const [id, entries] of Object.entries(panes)) {
    for (const entry of entries) entry.node.classList.toggle("chosen", entry.item === item);
    if (id !== from) reveal(byId(id), byId(id).querySelector(".chosen, .linked"));
  }
}

// ----- Panes

function placeName(place) {
  const [file, line] = place.split(":");
  return `${baseName(report.files[file].name)}:${line}`;
}

function sourcePlaces() {
  const lines = view.program?.passes.flatMap(linesOf) ?? [];
  return new Set([...lines, ...view.fn.fallbacks].flatMap((line) => line.places ?? []));
}

function showSource(file) {
  const places = sourcePlaces();
  const fused = new Set(view.program?.operations.flatMap((op) => (op.generated ? op.places : [])));
  const files = [...new Set([...places].map((place) => parseInt(place)))];
  view.file = files.includes(file) ? file : (files[0] ?? -1);
  const names = files.map((number) => report.files[number].name);
  fillSelect("file", names.map(baseName), files.indexOf(view.file));
  byId("file").title = report.files[view.file]?.name ?? "";
  byId("file").onchange = (event) => {
    showSource(files[event.target.selectedIndex]);
    mark("linked", view.chosen);
  };
  const lines = (report.files[view.file]?.lines ?? []).map((text, index) => {
    const place = `${view.file}:${index + 1}`;
    return { text, gutter: index + 1, item: places.has(place) && { places: [place] }, generated: fused.has(place) };
  });
  showCode("source", lines, files.length ? "The source of this file is not available." : "No source line belongs here.");
  reveal(byId("source"), panes.source[0]?.node);
}

function showPass(number) {
  const { passes = [], operations = [] } = view.program ?? {};
  view.pass = Math.max(0, Math.min(passes.length - 1, number));
  const textOf = (pass) => linesOf(pass).map((line) => line.text).join("\n");
  const labels = passes.map(
    (pass, i) => `${i + 1}/${passes.length}  ${pass.origin}${textOf(pass) === textOf(passes[i - 1]) ? " (no change)" : ""}`,
  );
  fillSelect("pass", labels, view.pass);
  byId("earlier").disabled = view.pass === 0;
  byId("later").disabled = view.pass >= passes.length - 1;
  const fused = new Set(operations.flatMap((op) => (op.generated ? op.values : [])));
  const lines = linesOf(passes[view.pass]).map((line) => {
    const operation = operations[line.operation];
    const generated = operation ? operation.generated : line.values?.some((value) => fused.has(value));
    const gutter = operation?.seconds ? duration(operation.seconds) : "";
    return { text: line.text, gutter, item: (line.places || operation) && line, generated };
  });
  const isListedOnly = view.version && !view.program;
  showCode("trace", lines, isListedOnly ? "This page has the traces of the most used compilations only." : "No call was traced.");
  if (view.chosen) choose(view.chosen);
}

function showOperation(operation) {
  if (operation === view.operation && operation) return;
  view.operation = operation;
  byId("kernel-name").textContent = byId("kernel-name").title = operation?.name ?? "";
  byId("facts").replaceChildren(...(operation ? factsOf(operation) : []));
  const texts = operation ? report.listings[operation.listing] : [];
  const lines = texts.map((text, index) => {
    const part = operation.parts[operation.partOfLine[index]];
    const isFirst = part?.name !== operation.parts[operation.partOfLine[index - 1]]?.name;
    return { text, gutter: (isFirst && part?.name) || "", item: part, generated: part && operation.generated };
  });
  const isC = texts.some((text) => text.endsWith(";"));
  showCode("kernel", lines, "Click a marked line of the source or the trace.", isC ? C : PYTHON);
  for (const row of byId("times").querySelectorAll(".row")) row.classList.toggle("linked", row.dataset.name === operation?.name);
  reveal(byId("times"), byId("times").querySelector(".linked"));
  showMemoryAt(view.program?.operations.indexOf(operation) ?? -1);
}

function factsOf(operation) {
  const time = operation.seconds ? `, in ${duration(operation.seconds)}` : "";
  const outputs = operation.outputs.map((output) => {
    const node = element("p", "", ` from ${output.name}${output.places.map((place) => ` at ${placeName(place)}`)}`);
    node.prepend(element("code", "", output.text));
    return node;
  });
  const heading = operation.executor === "torch" ? "Left to torch" : "Ends here";
  const reasons = operation.reason ? [element("p", "why", `${heading}: ${operation.reason}`)] : [];
  return [element("p", "", `Run by the ${operation.executor} executor${time}`), ...outputs, ...reasons];
}

function chooseOperation(number) {
  const line = linesOf(view.program.passes.at(-1)).findLast((each) => each.operation === number);
  if (line) choose(line);
}

function showTimes() {
  const groups = new Map();
  (view.program?.operations ?? []).forEach((operation, number) => {
    if (!operation.seconds) return;
    const group = groups.get(operation.name) ?? { ...operation, seconds: 0, numbers: [] };
    group.seconds += operation.seconds;
    group.numbers.push(number);
    groups.set(operation.name, group);
  });
  const sorted = [...groups.values()].sort((a, b) => b.seconds - a.seconds);
  const rows = sorted.map(({ name, seconds, numbers, generated }) => {
    const row = meterRow("button", numbers.length > 1 ? `${name} ×${numbers.length}` : name, seconds, sorted[0].seconds);
    row.classList.add("live", generated ? "generated" : "library");
    row.dataset.name = name;
    // Each click goes on to the next operation of that name.
    const current = () => view.program.operations.indexOf(view.operation);
    row.onclick = () => chooseOperation(numbers[(numbers.indexOf(current()) + 1) % numbers.length]);
    return row;
  });
  byId("times").replaceChildren(...(rows.length ? rows : [element("p", "empty", "No kernel of this trace ran.")]));
  byId("total").textContent = rows.length ? `${duration(sum(sorted.map((group) => group.seconds)))} a run` : "";
}

function svg(tag, className, attributes) {
  const node = document.createElementNS(byId("memory").namespaceURI, tag);
  for (const [name, value] of Object.entries({ class: className, ...attributes })) node.setAttribute(name, value);
  return node;
}

function showMemory() {
  const held = (view.program?.operations ?? []).map((operation) => operation.bytes);
  const [chart, peak] = [byId("memory"), largest(held)];
  const steps = held.map((count, i) => `L${i} ${100 - (98 * count) / (peak || 1)}h1`).join("");
  chart.setAttribute("viewBox", `0 0 ${held.length || 1} 100`);
  chart.replaceChildren(
    svg("rect", "cursor", { width: 1, height: 100 }),
    svg("path", "area", { d: `M0 100${steps}V100Z` }),
    svg("path", "edge", { d: steps.replace("L", "M") }),
  );
  byId("peak").textContent = held.length ? `at most ${bytes(peak)}, besides inputs` : "";
  const under = (event) => {
    const box = chart.getBoundingClientRect();
    return Math.min(held.length - 1, Math.floor(((event.clientX - box.left) / box.width) * held.length));
  };
  chart.onmousemove = (event) => showMemoryAt(under(event));
  chart.onmouseleave = () => showMemoryAt(view.program?.operations.indexOf(view.operation) ?? -1);
  chart.onclick = (event) => held.length && chooseOperation(under(event));
}

function showMemoryAt(number) {
  const [operation, cursor] = [view.program?.operations[number], byId("memory").firstChild];
  cursor.setAttribute("x", number);
  cursor.setAttribute("visibility", operation ? "visible" : "hidden");
  byId("memory-at").textContent = operation ? `${bytes(operation.bytes)} during ${operation.name}` : "";
}

function showCompilation() {
  const { reason, stages = {}, remarks = [] } = view.version ?? {};
  const times = Object.entries(stages).sort((a, b) => b[1] - a[1]);
  const fallbacks = view.fn.fallbacks.map((fallback) => {
    const node = element("p", `note warning${fallback.places.length ? " live" : ""}`, `Ran eagerly: ${fallback.text}`);
    node.onclick = () => choose(fallback);
    return node;
  });
  byId("compile-time").textContent = reason ? duration(sum(Object.values(stages))) : "";
  byId("compilation").replaceChildren(
    ...fallbacks,
    ...(reason ? [element("p", "note", `Compiled because ${reason}`)] : []),
    ...remarks.map((remark) => element("p", "note warning", remark)),
    ...times.filter(([, time]) => time >= 5e-4).map(([name, time]) => meterRow("div", name, time, times[0][1])),
  );
}

// ----- Choosing what to look at

function showProgram(number) {
  const programs = view.version?.programs ?? [];
  view.program = programs[number] ?? null;
  view.operation = view.chosen = null;
  const buttons = programs.map((program, i) => {
    const button = element("button", "", program.name);
    button.setAttribute("aria-pressed", i === number);
    button.onclick = () => showProgram(i);
    return button;
  });
  byId("programs").replaceChildren(...buttons);
  showTimes();
  showMemory();
  showSource(view.file);
  showOperation(null);
  showPass(Infinity);
  // Start at the generated kernel that takes longest.
  const scores = (view.program?.operations ?? []).map((op) => (op.seconds ?? 0) + (op.generated ? 1e6 : 0));
  if (scores.length) chooseOperation(scores.indexOf(largest(scores)));
  else if (!view.program && view.fn.fallbacks.length) choose(view.fn.fallbacks[0]);
}

function showVersion(number) {
  view.version = view.fn.versions[number] ?? null;
  const label = (version, i) => `Compilation ${i + 1} of ${view.fn.versions.length}, ${counted(version.runs, "run")}`;
  fillSelect("version", view.fn.versions.map(label), number);
  showCompilation();
  showProgram(0);
}

function showFunction(number) {
  view.fn = report.functions[number];
  const { versions, hits, eager } = view.fn;
  fillSelect("function", report.functions.map((each) => each.name), number);
  byId("counts").textContent = [
    counted(versions.length, "compilation"),
    counted(hits, "cache hit"),
    counted(eager, "eager call"),
  ].join(" · ");
  const runs = versions.map((version) => version.runs);
  showVersion(runs.indexOf(largest(runs)));
}

// Up and down go through the lines of the pane in focus, or of the trace. Left and right go through the passes.
function onKey(event) {
  if (event.target.tagName === "SELECT" || event.altKey || event.ctrlKey || event.metaKey) return;
  const [down, right] = [{ ArrowUp: -1, ArrowDown: 1 }[event.key], { ArrowLeft: -1, ArrowRight: 1 }[event.key]];
  if (right) showPass(view.pass + right);
  if (down) {
    const id = Object.hasOwn(panes, event.target.id) ? event.target.id : "trace";
    const entries = down > 0 ? panes[id] : [...panes[id]].reverse();
    const lastWith = (name) => entries.findLastIndex((entry) => entry.node.classList.contains(name));
    const next = entries[(lastWith("chosen") >= 0 ? lastWith("chosen") : lastWith("linked")) + 1];
    if (next) {
      choose(next.item, id);
      reveal(byId(id), next.node);
    }
  }
  if (down || right) event.preventDefault();
}

document.title = `${report.title} · Sferic`;
byId("title").textContent = report.title;
if (report.functions.length) {
  byId("function").onchange = (event) => showFunction(event.target.selectedIndex);
  byId("version").onchange = (event) => showVersion(event.target.selectedIndex);
  byId("pass").onchange = (event) => showPass(event.target.selectedIndex);
  byId("earlier").onclick = () => showPass(view.pass - 1);
  byId("later").onclick = () => showPass(view.pass + 1);
  byId("wrap").onchange = (event) => {
    document.body.classList.toggle("wrapped", event.target.checked);
    if (view.chosen) choose(view.chosen);
  };
  document.onkeydown = onKey;
  showFunction(0);
} else {
  byId("function").hidden = byId("version").hidden = true;
  document.querySelector("main").replaceWith(element("p", "empty", "No jitted function was called."));
}
