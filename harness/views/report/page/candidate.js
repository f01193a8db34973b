
// One candidate in a dialog. Its id in the address opens it, so it can be linked to.

const RELATIVES_SHOWN = 24;
const dialog = find("#candidate");
const byId = new Map(candidates.map((candidate) => [candidate.id, candidate]));
const openCandidate = (candidate) => (location.hash = candidate.id);

function relatives(title, some) {
  const more = some.length > RELATIVES_SHOWN && ` and ${count(some.length - RELATIVES_SHOWN)} more`;
  const links = some.slice(0, RELATIVES_SHOWN).flatMap((relative) => [" ", linkTo(relative)]);
  return some.length && element("p", { class: "quiet" }, title, links, more);
}

function changeCell(us, before) {
  if (!before) return element("td", {});
  const percent = 100 * (us / before - 1);
  const tone = percent <= -2 ? "good" : percent >= 2 ? "bad" : "quiet";
  return element("td", { class: `number ${tone}` }, `${percent < 0 ? "−" : "+"}${Math.abs(percent).toFixed(1)}%`);
}

function caseTable(candidate, parent) {
  const numberCell = (tag, text) => element(tag, { class: "number" }, text);
  const titles = ["µs", "vs parent", "Speedup"].map((title) => numberCell("th", title));
  const rows = candidate.times.map(
    (us, place) =>
      us &&
      element("tr", {}, [
        element("td", {}, data.cases[place]),
        numberCell("td", microseconds(us)),
        changeCell(us, parent?.times[place]),
        numberCell("td", times(data.reference[place] && data.reference[place] / us)),
      ]),
  );
  const table = element("table", {}, element("tr", {}, element("th", {}, "Case"), titles), rows);
  return rows.length && element("div", { class: "scroll" }, table);
}

function diffView(candidate) {
  if (candidate.diff === null) {
    const command = element("code", {}, `harness show ${candidate.id} --diff`);
    return element("p", { class: "quiet" }, "To keep this page small, its diff is left out. Run ", command, ".");
  }
  const tone = (line) => (/^(\+\+\+ b\/|--- a\/|@@)/.test(line) ? "quiet" : { "+": "added", "-": "removed" }[line[0]]);
  const lines = candidate.diff.trimEnd().split("\n");
  return element("pre", { class: "diff" }, lines.map((line) => element("span", { class: tone(line) ?? "" }, line)));
}

function showAddressedCandidate() {
  const candidate = byId.get(location.hash.slice(1));
  if (!candidate) return dialog.close();
  const parents = candidate.parents.map((number) => candidates[number]);
  const close = element("button", {}, "Close");
  close.onclick = () => dialog.close();
  const facts = [
    `from ${candidate.origin}`,
    candidate.score && `${microseconds(candidate.score)} µs`,
    candidate.speedup && `${times(candidate.speedup)} the reference`,
    candidate.imported && "measured in another workspace",
  ];
  dialog.replaceChildren(
    element("div", {}, [
      element("div", { class: "heading" }, element("h2", {}, element("code", {}, candidate.id)), close),
      element("p", {}, standingPill(candidate), " ", ideaLabel(candidate.idea), facts.map((fact) => fact && ` · ${fact}`)),
      candidate.note && element("p", { class: "text" }, candidate.note),
      candidate.message && element("pre", { class: "text" }, candidate.message),
      relatives("Parents", parents),
      relatives("Children", ranked.filter((other) => other.parents.includes(candidate.number))),
      element("h3", {}, parents.length ? `Changes from ${shortId(parents[0])}` : "Source"),
      diffView(candidate),
      caseTable(candidate, parents[0]),
    ]),
  );
  if (!dialog.open) dialog.showModal();
  dialog.scrollTop = 0;
}

// No element has this id, so the page stays where it is scrolled to.
dialog.onclose = () => !dialog.open && byId.has(location.hash.slice(1)) && location.replace("#-");
dialog.onclick = (event) => event.target === dialog && dialog.close();
addEventListener("hashchange", showAddressedCandidate);
showAddressedCandidate();
