# What a client of `harness mcp` is told: `about`, then one line for each argument.
about: >-
  A search for fast, correct kernels. Call `next` for an assignment and read its brief. Change the parent,
  check it with `evaluate`, and hand it in with `submit`. An evaluation can take minutes.
next:
  about: Take the next assignment, with a parent, an idea, a move, and a brief that explains the problem.
  to: A new folder inside the workspace, such as work/1, to write the parent's files to. Without it, use `show`.
submit:
  about: Evaluate a kernel and archive it, whatever the result.
  path: A folder with a kernel.py, or one .py file, relative to the workspace.
  files: Instead of `path`, the text of every file by its name, kernel.py among them.
  assignment: From `next`. It supplies the parents and the idea.
  note: What you changed, and why that should be faster.
  idea: The name of its idea, where the assignment has none.
  parents: The ids of the candidates that it comes from, where there is no assignment.
  case: Run only the cases whose names contain this text. That earns no score.
evaluate:
  about: Check and time a kernel without archiving it.
  path: A folder with a kernel.py, or one .py file, relative to the workspace.
  files: Instead of `path`, the text of every file by its name, kernel.py among them.
  case: Run only the cases whose names contain this text.
profile:
  about: Show where an archived candidate spends its time.
  id: Its id, or the start of it.
  case: A part of a timed case's name. By default, the slowest.
show:
  about: Show one candidate's record.
  id: Its id, or the start of it.
  source: Add its files.
leaderboard:
  about: List this device's fastest candidates, the leader first.
  top: How many.
ideas:
  about: List the ideas, with their evidence and their state.
