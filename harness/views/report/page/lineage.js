
// Where the lineage's nodes go: a column per generation, each child as near its first parent's row as fits.

function layOutLineage() {
  const nodes = new Map();
  const columns = [];
  for (const number of data.lineage) {
    // Only older candidates are in `nodes` yet, so clocks that disagree cannot make a cycle.
    const parents = candidates[number].parents.map((parent) => nodes.get(parent)).filter(Boolean);
    const x = Math.max(-1, ...parents.map((parent) => parent.x)) + 1;
    const node = { candidate: candidates[number], parents, x, y: 0, size: 1 };
    nodes.set(number, node);
    (columns[x] ??= []).push(node);
  }
  for (const node of [...nodes.values()].reverse()) if (node.parents.length) node.parents[0].size += node.size;
  for (const column of columns) placeColumn(column);
  return nodes;
}

function placeColumn(column) {
  const wanted = (node) => node.parents[0]?.y ?? 0;
  // Among siblings, those with the most descendants go in the middle, which keeps long lines straight.
  column.sort((a, b) => b.size - a.size).forEach((node, place) => (node.side = place % 2 ? place : -place));
  column.sort((a, b) => wanted(a) - wanted(b) || a.side - b.side);
  // Neighbours that would overlap become a block, centred on the rows that its members want.
  const blocks = [];
  const top = (block) => block.sum / block.members.length - (block.members.length - 1) / 2;
  for (const node of column) {
    let block = { members: [node], sum: wanted(node) };
    while (blocks.length && top(blocks.at(-1)) + blocks.at(-1).members.length > top(block)) {
      const above = blocks.pop();
      block = { members: [...above.members, ...block.members], sum: above.sum + block.sum };
    }
    blocks.push(block);
  }
  for (const block of blocks) block.members.forEach((node, place) => (node.y = top(block) + place));
}
