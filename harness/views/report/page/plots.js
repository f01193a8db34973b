
// The three plots. They take their colours from the style sheet, and are drawn again when it changes.

const MAX_DOTS = 1500;
const cssValue = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function hoverText(candidate) {
  const result = candidate.score ? `${microseconds(candidate.score)} µs, ${candidate.standing}` : candidate.standing;
  const lines = [`${shortId(candidate)} ${shorten(candidate.idea, 30)}`, result, shorten(candidate.note, 50)];
  return lines.map(plotText).join("<br>");
}

function markers(some, x, y, marker) {
  const customdata = some.map((candidate) => candidate.number);
  return { mode: "markers", x, y, marker, customdata, hovertext: some.map(hoverText), hoverinfo: "text" };
}

const axis = (options) => ({ gridcolor: cssValue("--line"), zeroline: false, automargin: true, ...options });

async function draw(selector, traces, layout) {
  const plot = find(selector);
  const defaults = {
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    font: { family: getComputedStyle(document.body).fontFamily, size: 12, color: cssValue("--quiet") },
    margin: { l: 8, r: 8, t: 8, b: 8 },
    hoverlabel: { bgcolor: cssValue("--card"), bordercolor: cssValue("--line"), font: { color: cssValue("--text") } },
    showlegend: false,
    hovermode: "closest",
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
  };
  await Plotly.newPlot(plot, traces, { ...defaults, ...layout }, { displayModeBar: false });
  plot.on("plotly_click", ({ points: [point] }) => point.customdata != null && openCandidate(candidates[point.customdata]));
}

function nothingToDraw(selector, text) {
  find(selector).style.height = "auto";
  find(selector).replaceChildren(element("p", { class: "quiet" }, text));
}

// Ticks with whole labels: Plotly's own label a short logarithmic axis with bare digits.
function logTicks(low, high) {
  const decades = high - low;
  if (decades < 0.6) return {};
  const leads = decades > 3.5 ? [1] : decades > 1.3 ? [1, 2, 5] : [1, 1.5, 2, 3, 5, 7];
  const tickvals = [];
  for (let power = Math.floor(low); power <= high; power++) tickvals.push(...leads.map((lead) => lead * 10 ** power));
  return { tickvals, ticktext: tickvals.map(count) };
}

// Each breakthrough has its number, and its idea's name where that covers no other label.
function breakthroughLabels(toPixels) {
  const taken = [];
  return data.breakthroughs.map((number, place) => {
    const candidate = candidates[number];
    const [x, y] = toPixels(candidate);
    const name = shorten(candidate.idea || candidate.origin, 22);
    const width = 7 * name.length + 24;
    const fits = x > width && !taken.some(([otherX, otherY]) => x - width < otherX && Math.abs(y - otherY) < 20);
    taken.push([x, y]);
    return {
      x: number + 1,
      y: Math.log10(candidate.score),
      text: fits ? `<b>${place + 1}</b> ${plotText(name)}` : `<b>${place + 1}</b>`,
      font: { color: cssValue("--text") },
      showarrow: false,
      xanchor: "right",
      yanchor: "top",
      xshift: -3,
      yshift: -1,
    };
  });
}

function drawProgress() {
  const passed = candidates.filter((candidate) => candidate.score);
  if (!passed.length) return nothingToDraw("#progress-plot", "No candidate has a score yet.");
  const every = Math.ceil(passed.length / MAX_DOTS);
  const dots = passed.filter((_, place) => place % every === 0);
  if (every > 1) {
    const caption = `The line follows verified kernels. The dots are one in ${every} of the ${count(passed.length)} candidates that passed; click one to open it.`;
    find("#progress-caption").textContent = caption;
  }
  const steps = data.steps.map((number) => candidates[number]);
  const points = (some, marker) => markers(some, some.map((c) => c.number + 1), some.map((c) => c.score), marker);
  const logs = [...dots, ...steps].map((candidate) => Math.log10(candidate.score));
  const spread = Math.max(Math.max(...logs) - Math.min(...logs), 0.05);
  const [low, high] = [Math.min(...logs) - 0.1 * spread, Math.max(...logs) + 0.07 * spread];
  const [left, right] = [1 - Math.max(0.04 * candidates.length, 0.5), 1.01 * candidates.length + 0.5];
  const { clientWidth, clientHeight } = find("#progress-plot");
  const annotations = breakthroughLabels((candidate) => [
    ((candidate.number + 1 - left) / (right - left)) * (clientWidth - 80),
    ((Math.log10(candidate.score) - low) / (high - low)) * (clientHeight - 50),
  ]);
  const shapes = [];
  if (data.runStart) {
    const x = data.runStart + 0.5;
    const line = { color: cssValue("--quiet"), width: 1, dash: "dot" };
    shapes.push({ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1, line });
    const side = x < 0.7 * right ? { text: "latest search →", xanchor: "left" } : { text: "latest search", xanchor: "right" };
    annotations.push({ x, yref: "paper", y: 1, yanchor: "top", showarrow: false, ...side });
  }
  const accent = cssValue("--accent");
  const curve = {
    mode: "lines",
    x: [...steps.map((step) => step.number + 1), candidates.length],
    y: [...steps.map((step) => step.score), steps.at(-1)?.score],
    line: { shape: "hv", color: accent, width: 2.5 },
    hoverinfo: "skip",
  };
  const sizes = steps.map((step) => (data.breakthroughs.includes(step.number) ? 11 : 6));
  const traces = [
    points(dots, { color: dots.map((c) => colourOf(c.idea)), size: dots.length > 200 ? 5 : 8, opacity: 0.5 }),
    curve,
    points(steps, { color: accent, size: sizes, opacity: 1, line: { color: cssValue("--card"), width: 1.5 } }),
  ];
  const wholeNumbers = candidates.length < 12 ? { dtick: 1 } : {};
  return draw("#progress-plot", traces, {
    xaxis: axis({ title: { text: "candidate" }, range: [left, right], showgrid: false, tickformat: ",d", ...wholeNumbers }),
    yaxis: axis({ title: { text: "score, µs", standoff: 8 }, type: "log", range: [low, high], ...logTicks(low, high) }),
    annotations,
    shapes,
  });
}

function drawShapes() {
  const rows = data.heatMap.map((number) => candidates[number]);
  if (!rows.length) return nothingToDraw("#shapes-plot", "No candidate has a time for every shape yet.");
  const verified = ranked.filter((candidate) => candidate.standing === "verified");
  const fastest = data.cases.map((_, place) =>
    (verified.length ? verified : rows).reduce((best, c) => Math.min(best, c.times[place] ?? Infinity), Infinity),
  );
  const labels = rows.map((c) => plotText(`${shorten(c.idea, 18)}  ${shortId(c)}${c.standing === "verified" ? "" : "†"}`));
  const table = rows.map((candidate) => candidate.times);
  if (data.reference.length) labels.push("the reference"), table.push(data.reference);
  const cells = (value) => table.map((row, y) => row.map((us, x) => (us ? value(us, x, y) : null)));
  const trace = {
    type: "heatmap",
    z: cells((us, x) => Math.log2(us / fastest[x])),
    text: cells((us) => microseconds(us)),
    hovertext: cells((us, x, y) => `${labels[y]}<br>${plotText(data.cases[x])}: ${times(us / fastest[x])} the fastest`),
    customdata: cells((us, x, y) => rows[y]?.number),
    texttemplate: "%{text}",
    textfont: { color: cssValue("--text"), size: 12 },
    hoverinfo: "text",
    zmin: 0,
    zmax: 3,
    colorscale: [[0, cssValue("--fast")], [1 / 6, cssValue("--middling")], [1, cssValue("--slow")]],
    colorbar: { tickvals: [0, 1, 2, 3], ticktext: ["fastest", "2×", "4×", "≥ 8×"], thickness: 8, outlinewidth: 0, ypad: 6 },
    xgap: 2,
    ygap: 2,
  };
  const named = (ticktext) => ({ tickvals: [...ticktext.keys()], ticktext, ticks: "", showgrid: false, fixedrange: true });
  find("#shapes-plot").style.minWidth = `${260 + 68 * data.cases.length}px`;
  return draw("#shapes-plot", [trace], {
    height: 70 + 30 * table.length,
    xaxis: axis({ ...named(data.cases.map((name) => plotText(name).replace(" ", "<br>"))), side: "top" }),
    yaxis: axis({ ...named(labels), autorange: "reversed", ticklabelstandoff: 8 }),
  });
}

function drawLineage() {
  const byNumber = layOutLineage();
  const nodes = [...byNumber.values()];
  if (!nodes.length) return nothingToDraw("#lineage-plot", "There is no candidate yet.");
  const ideas = new Set(nodes.map((node) => node.candidate.idea));
  const named = [...ideaColours.keys()].filter((idea) => ideas.has(idea));
  const others = named.length < ideas.size ? [element("span", { class: "idea" }, "other")] : [];
  find("#legend").replaceChildren(...named.map(ideaLabel), ...others);

  const edges = (pairs, line) => ({
    mode: "lines",
    x: pairs.flatMap(([from, to]) => [from.x, to.x, null]),
    y: pairs.flatMap(([from, to]) => [from.y, to.y, null]),
    line,
    hoverinfo: "skip",
  });
  const leader = byNumber.get(data.leader);
  const trunk = [];
  for (let node = leader; node?.parents.length; node = node.parents[0]) trunk.push([node.parents[0], node]);
  const parentPairs = (start, end) => nodes.flatMap((node) => node.parents.slice(start, end).map((parent) => [parent, node]));
  const [xs, ys] = [nodes.map((node) => node.x), nodes.map((node) => node.y)];
  const rowCount = Math.max(...ys) - Math.min(...ys) + 1;
  const size = rowCount > 60 ? 6 : 9;
  const traces = [
    edges(parentPairs(0, 1), { color: `${OTHER_COLOUR}66`, width: 1 }),
    edges(parentPairs(1), { color: `${OTHER_COLOUR}99`, width: 1, dash: "dot" }),
    edges(trunk, { color: cssValue("--accent"), width: 3 }),
    markers(nodes.map((node) => node.candidate), xs, ys, {
      color: nodes.map((node) => colourOf(node.candidate.idea)),
      symbol: nodes.map((node) => (node === leader ? "star" : hasFailed(node.candidate) ? "x" : "circle")),
      size: nodes.map((node) => (node === leader ? 18 : hasFailed(node.candidate) ? size - 2 : size)),
      opacity: 1,
      line: { width: 0 },
    }),
  ];
  find("#lineage-plot").style.minWidth = `${9 * Math.max(...xs)}px`;
  return draw("#lineage-plot", traces, {
    height: Math.min(110 + 16 * rowCount, 560),
    xaxis: axis({ title: { text: "generation" }, showgrid: false, ...(Math.max(...xs) < 12 ? { dtick: 1 } : {}) }),
    yaxis: { visible: false },
  });
}

let drawing = Promise.resolve();
let drawnFor = "";
function drawPlots() {
  const look = `${document.body.clientWidth} ${cssValue("--page")}`;
  if (look === drawnFor) return;
  drawnFor = look;
  drawing = drawing.then(async () => {
    if (look !== drawnFor) return; // a later change is waiting
    for (const drawOne of [drawProgress, drawShapes, drawLineage]) await drawOne();
    document.body.dataset.drawn = look;
    performance.mark("drawn");
  });
}

addEventListener("resize", drawPlots);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawPlots);
drawPlots();
