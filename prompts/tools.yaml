# What a model is told about each tool: `about`, then one line for each argument.
read_file:
  about: Read numbered lines of a file. The numbers are not part of it. A long file comes in pieces.
  path: A file of the candidate, such as kernel.py, or one under references/.
  first_line: From 1, the default.
  last_line: Inclusive. By default, as far as fits.
  candidate: The id of another candidate to read from. By default, the working copy.
search_files:
  about: Find the lines that contain a text, in the candidate's files and in references/.
  text: Plain text, not a regular expression. Case is ignored, and | separates alternatives.
  path: Search only files whose path starts so.
  candidate: The id of another candidate to search. By default, the working copy.
show_candidate:
  about: Show a candidate of the archive, with its note, result, files and diff from its parent.
  candidate: Its id, or the start of it.
  against: The id of a candidate to diff it against instead.
  path: Diff only the files whose path starts so.
  first_line: Of the diff, which comes in pieces if it is long. From 1, the default.
edit_file:
  about: Replace an exact piece of text in a file of the working copy.
  path: The file.
  old: The text as it stands, indentation included. Take enough of it to be unique.
  new: What takes its place.
  every: Replace all occurrences.
replace_lines:
  about: >-
    Replace a range of lines, such as a whole function, without retyping the old text. Later lines shift,
    so make several such edits from the bottom up. Take the numbers from `read_file` or an outline; do not count.
  path: The file.
  first_line: The first line to replace.
  last_line: The last line to replace. With first_line - 1, the text is inserted before first_line.
  new: The new lines. Empty deletes the range.
write_file:
  about: Create a file in the working copy, or replace one whole. Never retype a long file; edit it.
  path: A relative path, such as panel.py or cuda/panel.cu.
  text: Its whole text.
delete_file:
  about: Remove a file from the working copy.
  path: The file.
copy_file:
  about: Copy a file of another candidate, or one under references/, into the working copy.
  path: The file to copy.
  candidate: Its candidate's id, or the start of it. Leave it out for a file under references/.
  to: Its name in the working copy. By default the same, which overwrites.
restore:
  about: Replace the whole working copy by a candidate, such as the parent or one of your evaluations.
  candidate: Its id, or the start of it.
compile:
  about: >-
    Build the working copy for the GPU without using it. Its host code runs on tensors without data. Shows the
    compiler's errors, or each kernel's registers, shared memory and spills, and the warnings of NVRTC and ptxas.
    If it fails, the reply's later calls are skipped.
  case: Build only what the timed cases whose names contain this text need, which is much quicker. By default, all.
  architecture: Another card to build for, such as sm_80, sm_89 or sm_100, with that card's shared memory.
  kernel: Show only the kernels whose names contain this text.
  listing: Show the first such kernel's code instead, as sass, or for Triton also ttgir or ptx.
  first_line: Of the listing. From 1, the default.
  matching: List only the lines that contain this text, such as BAR or STL, each with its number.
sanitize:
  about: >-
    Run one call under compute-sanitizer, and see the source lines of bad memory accesses. It holds the device for ten
    seconds or more, so name a small case. An evaluation that crashes on such an access does this by itself.
  case: A test or a timed case. Of several that hold this text, the first is taken.
  races: Look for races in shared memory instead.
compare:
  about: >-
    Time variants in alternation with the working copy, with every output checked. On a quiet device it settles differences
    of a percent or two. It archives nothing. Each variant holds the device about twice as long as a full evaluation, or longer without `case`.
  variants: 'Each is a candidate''s id, or other values for constants at the top level of Python files: "BLOCK=64, WARPS=8".'
  case: Only the timed cases whose names contain this text. By default, all.
run_script:
  about: >-
    Run Python on the device, in the candidate's sandbox, and see what it prints. `import kernel` gives the
    working copy's kernel.py, and `from candidate import panel` its panel.py. Use it to debug numerics or to time one part, on inputs that the script makes itself.
    Nothing is kept, and it earns no score.
  script: The whole script.
  other: >-
    A candidate's id, such as the parent's, to time or check side by side with the working copy. The script
    gets it with `from candidate.other import kernel as other`. It is built in advance, as the working copy is.
  on_host: >-
    Run it on the CPU, at once and without the device. There it can try an algorithm in PyTorch, run Triton kernels in
    the interpreter on small CPU tensors, or build C++ with g++ as a shared library for ctypes. A linked program cannot be run.
evaluate:
  about: >-
    Build, test and time the working copy, and archive it with the result. Without `case`, it gets a score,
    and is verified if it would lead.
  note: What you changed and why that should be faster, in a sentence or two.
  case: Run only the cases whose names contain this text, such as a shape. By default, all.
profile:
  about: Show where the working copy spends its time on one timed case.
  case: The case's name. Of several that hold this text, the first is taken.
  kernel: >-
    Part of a GPU kernel's name. Adds Nsight Compute's stalls by source line for its first launch, which holds the
    device for ten seconds or more.
name_idea:
  about: State your new idea. Only for an assignment that leaves the idea to you.
  name: Two to four words, such as split-k-update.
  hypothesis: The bottleneck, the change and the gain that you expect, in at most 600 characters.
  cases: The cases that it aims at.
  differs: Only once you are shown a retired idea like it. What is different this time.
open_idea:
  about: Open an idea for the workers to develop.
  name: Two to four words, such as split-k-update.
  hypothesis: The bottleneck, the change, the expected gain and the first step, in at most 600 characters.
  cases: The cases that it aims at.
  differs: Only once you are shown a retired idea like it. What is different this time.
finish:
  about: End the assignment. Edits that have no full evaluation yet get one.
  note: What you tried, what it measured, and the most promising next step, in at most 500 characters.
  lesson: >-
    Optional, and rare. One fact that your evaluations showed and that would save workers on other ideas an
    attempt, with its shapes and figures, in at most 400 characters.
  replaces: The ids of listed lessons that yours takes in or corrects.
  exhausted: True if your evaluations show that this idea has nothing left to gain. It is then retired, with your note as the reason.
