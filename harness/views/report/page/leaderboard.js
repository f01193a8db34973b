
// Every candidate, sorted and filtered, one page at a time.

const PAGE_ROWS = 15;
const COLUMNS = [
  { title: "#", class: "number", key: (c) => c.rank, cell: (c) => c.score && count(c.rank + 1) },
  { title: "Id", key: (c) => c.id, cell: linkTo },
  { title: "µs", class: "number", key: (c) => c.score, cell: (c) => microseconds(c.score) },
  { title: "Speedup", class: "number", key: (c) => c.speedup, cell: (c) => times(c.speedup) },
  { title: "Status", key: (c) => c.standing, cell: standingPill },
  { title: "Idea", key: (c) => c.idea, cell: (c) => ideaLabel(c.idea) },
  { title: "Origin", class: "wide-only", key: (c) => c.origin, cell: (c) => c.origin },
  { title: "Order", class: "number wide-only", key: (c) => c.number, cell: (c) => count(c.number + 1) },
  { title: "Note", class: "note wide-only", key: (c) => c.note, cell: (c) => shorten(c.note, 200) },
];
const board = { column: COLUMNS[0], direction: 1, rows: ranked, start: 0 };

function compareRows(a, b) {
  const [left, right] = [board.column.key(a), board.column.key(b)];
  if (left === null || right === null) return (left === null) - (right === null); // failures stay last
  return board.direction * ((left > right) - (left < right));
}

function selectRows() {
  const words = find("#filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const matches = (c) => {
    c.searched ??= [c.id, c.idea, c.origin, c.standing, c.note, c.message].join(" ").toLowerCase();
    return words.every((word) => c.searched.includes(word));
  };
  board.rows = ranked.filter(matches).sort(compareRows);
  showRows(0);
}

function showRows(start) {
  board.start = start;
  const shown = board.rows.slice(start, start + PAGE_ROWS);
  const rows = shown.map((candidate) => {
    const cells = COLUMNS.map((column) => element("td", { class: column.class ?? "" }, column.cell(candidate)));
    const row = element("tr", { "data-id": candidate.id, class: candidate.id === data.leader ? "leader" : "" }, cells);
    row.onclick = () => openCandidate(candidate);
    return row;
  });
  find("#leaderboard tbody").replaceChildren(...rows);
  const range = `${count(start + 1)}–${count(start + shown.length)} of ${count(board.rows.length)}`;
  find("#range").textContent = shown.length ? range : "No candidate matches.";
  find("#previous").disabled = start === 0;
  find("#next").disabled = start + PAGE_ROWS >= board.rows.length;
  for (const column of COLUMNS) column.header.removeAttribute("aria-sort");
  board.column.header.setAttribute("aria-sort", board.direction > 0 ? "ascending" : "descending");
}

for (const column of COLUMNS) {
  column.header = element("th", { class: column.class ?? "" }, element("button", {}, column.title));
  column.header.onclick = () => {
    board.direction = board.column === column ? -board.direction : 1;
    board.column = column;
    selectRows();
  };
}
find("#leaderboard thead").append(element("tr", {}, COLUMNS.map((column) => column.header)));
find("#filter").oninput = selectRows;
find("#previous").onclick = () => showRows(board.start - PAGE_ROWS);
find("#next").onclick = () => showRows(board.start + PAGE_ROWS);
showRows(0);
