"""The differences between a report and what PyTorch had, aspect by aspect."""

import ast
import re
from collections import Counter, defaultdict

import torch

from oracle.tracing import Line

ASPECTS = ["passes", "nodes", "saves", "lanes", "writes", "operations", "steps", "values"]
CACHED_CAST = "ToCopyBackward0"
"""Autocast shares it between calls, so the report may not know its line."""


def shows(printed, tensor):
    """Whether the text gives these values, to its four or more digits."""
    numbers = re.sub(r"\b(nan|inf)\b", r"'\1'", printed).replace("-'", "'-")
    shown = torch.tensor([float(one) for one in _flat(ast.literal_eval(numbers))]).double()
    true = tensor.detach().flatten().double()
    return shown.shape == true.shape and torch.allclose(shown, true, 1e-3, 1e-30, equal_nan=True)


def _flat(values):
    return [one for part in values for one in _flat(part)] if isinstance(values, list) else [values]


class Comparison:
    """Matches each pass, node, save, lane and write of a report with the true one."""

    def __init__(self, report, truth, since):
        """The report covers the time from `since` until now."""
        self.report, self.truth, self.since = report, truth, since
        self.differences = []
        self.nodes, self.memories, self.passes = {}, {}, {}
        self.times = defaultdict(list)
        """For each event of each step, the times at which it may have happened."""
        self.saves = []
        self._match_passes()
        for index, node in self.nodes.items():
            self._match_saves(report["nodes"][index], node)
        self._match_lanes()
        self._check_operations()
        self._check_steps()
        for shown, node, save in self.saves:
            self._check_save(shown, node, save)

    def expect(self, aspect, what, shown, true):
        if shown != true:
            self.differ(aspect, f"{what}: the report has {shown}, and PyTorch {true}")

    def differ(self, aspect, text):
        assert aspect in ASPECTS
        self.differences.append((aspect, text))

    def line(self, located):
        if "site" not in located:
            return None
        site = self.report["sites"][located["site"]]
        return Line(site["line"], site["code"].strip())

    def _match_passes(self):
        by_line = defaultdict(list)
        for one in self.truth.passes:
            if one.time >= self.since:
                by_line[self.truth.line_at(one.time)].append(one)
        counts = Counter()
        for index, shown in enumerate(self.report["backwards"]):
            line, count = self.line(shown), shown["count"]
            if not self.truth.times_of(line):  # the warm-up, which is not traced
                continue
            counts[line] = max(counts[line], count)
            if count <= len(by_line[line]):
                true = self.passes[index] = by_line[line][shown.get("number", count) - 1]
                self._match_nodes(f"roots of {line}", shown["roots"], true.roots)
                failed = true.ran[-1] if true.failed and true.ran else None
                shown_failed = self.nodes.get(shown.get("failed_at"))
                self.expect(
                    "passes", f"{line} fails at", *(n and n.name for n in (shown_failed, failed))
                )
        self.expect("passes", "counts", dict(counts), {k: len(v) for k, v in by_line.items()})

    def _match_nodes(self, what, indexes, nodes):
        shown = [self.report["nodes"][index] for index in indexes]
        names = [node["name"] for node in shown], [node.name for node in nodes]
        self.expect("nodes", what, *names)
        if names[0] != names[1]:
            return
        for index, described, node in zip(indexes, shown, nodes, strict=True):
            if index not in self.nodes:
                self.nodes[index] = node
                self._check_node(described, node)
                self._match_nodes(
                    f"inputs of {node.name}", described.get("inputs", []), node.inputs
                )

    def _check_node(self, shown, node):
        what = f"{node.name} of {self.truth.line_at(node.time)}"
        if node.leaf:
            self._check_name("nodes", shown.get("label"), node.leaf)
        elif "site" in shown or node.name != CACHED_CAST:
            self.expect("nodes", f"line of {what}", self.line(shown), self.truth.line_at(node.time))
        result = shown.get("shape"), f"torch.{shown.get('dtype')}"
        if "shape" in shown and result not in node.results:
            self.expect("nodes", f"result of {what}", result, node.results)

    def _check_name(self, aspect, name, memory):
        meant = self.truth.named[name]
        if meant and memory not in meant:
            self.differ(aspect, f"`{name}` never stood for the tensor of that name")

    def _match_saves(self, shown, node):
        what = f"{node.name} of {self.truth.line_at(node.time)}"
        for saved in shown.get("saved", ()):
            lane = self.report["tensors"][saved["tensor"]]
            if not (save := (node.saves or {}).get(saved["slot"])):
                continue
            self.saves.append((saved, node, save))
            facts = saved.get("shape", lane["shape"]), saved["version"]
            self.expect(
                "saves", f"{saved['slot']} of {what}", facts, (list(save.copy.shape), save.version)
            )
            memory = save.memory if save.reads else self.truth.memory_of(save.tensor)
            if self.memories.setdefault(saved["tensor"], memory) is not memory:
                self.differ("lanes", f"`{lane['name']}` stands for two tensors")
        if shown.get("saves_unseen"):
            self.expect(
                "saves", f"{what} ran", True, any(node in one.ran for one in self.truth.passes)
            )
        elif node.saves:
            # The tensors that PyTorch makes of Python numbers are left out on purpose.
            slots = {saved["slot"] for saved in shown.get("saved", ())}
            needed = {
                slot for slot, save in node.saves.items() if save.copy.dim() and save.copy.numel()
            }
            if not needed <= slots <= set(node.saves):
                self.expect("saves", f"slots of {what}", slots, set(node.saves))

    def _match_lanes(self):
        if len(set(self.memories.values())) < len(self.memories):
            self.differ("lanes", "one tensor has two lanes")
        for index, lane in enumerate(self.report["tensors"]):
            writes = [write for write in self.report["writes"] if write["tensor"] == index]
            memories = (
                [self.memories[index]] if index in self.memories else self._like(lane, writes)
            )
            if not memories:
                self.differ("lanes", f"PyTorch had no tensor like `{lane['name']}`")
                continue
            self._check_lane(lane, memories[0])
            for write in writes:
                times = {time for memory in memories for time in self._times_of(write, memory)}
                if times:
                    self.times[write["step"]].append(times)
                else:
                    versions = f"v{write['before']} → v{write['after']}"
                    self.differ(
                        "writes", f"{self._line_of(write)} never took `{lane['name']}` {versions}"
                    )
            if index in self.memories:
                self._check_none_missing(lane, writes, memories[0])

    def _check_lane(self, lane, memory):
        what = f"`{lane['name']}`"
        self._check_name("lanes", lane["name"], memory)
        self.expect("lanes", f"last version of {what}", lane["version"], memory.version)
        self.expect("lanes", f"dtype of {what}", f"torch.{lane['dtype']}", str(memory.first.dtype))
        shapes = self.truth.named[lane["name"]].get(memory, memory.shapes)
        if tuple(lane["shape"]) not in shapes:
            self.expect("lanes", f"shape of {what}", lane["shape"], shapes)

    def _like(self, lane, writes):
        """For a tensor that no drawn node saved: the best fits, of which a loop has many."""

        def fit(memory):
            return (
                memory in self.truth.named[lane["name"]],
                sum(bool(self._times_of(write, memory)) for write in writes),
                memory.version == lane["version"],
                str(memory.first.dtype) == f"torch.{lane['dtype']}",
            )

        fits = {
            one: fit(one)
            for one in self.truth.memories.values()
            if tuple(lane["shape"]) in one.shapes
        }
        best = max(fits.values(), default=None)
        return [memory for memory in fits if fits[memory] == best]

    def _line_of(self, write):
        return self.line(self.report["operations"][write["operation"]])

    def _times_of(self, write, memory):
        """When the write's line ran, and the memory had its versions."""
        line = self._line_of(write)
        times = self.truth.times_of(line) if line else [change.time for change in memory.changes]
        return [
            time
            for time in times
            if memory.born <= time
            and memory.version_at(time - 1) <= write["before"]
            and write["after"] <= memory.version_at(time)
        ]

    def _check_none_missing(self, lane, writes, memory):
        """From its first save on, a lane has every write that PyTorch made."""
        saved = [save.time for _, _, save in self.saves if save.memory is memory]
        changes = [
            change for change in memory.changes if change.time > min(saved, default=self.truth.now)
        ]
        if any("number" in shown for shown in self.report["backwards"]):  # later turns are left out
            end = max(one.time for one in self.passes.values())
            changes = [change for change in changes if change.time <= end]
        bumps = {version for write in writes for version in range(write["before"], write["after"])}
        uncounted = Counter(self._line_of(write) for write in writes)
        for change in changes:
            line = self.truth.line_at(change.time)
            if change.after > change.before:
                is_told = bumps >= set(range(change.before, change.after))
            else:
                uncounted[line] -= 1
                is_told = uncounted[line] >= 0 or change.time not in memory.used
            if not is_told:
                self.differ(
                    "writes", f"`{lane['name']}` lacks the write of {line} at v{change.before}"
                )

    def _check_operations(self):
        truth, rows = self.truth, defaultdict(list)
        for row in self.report["operations"]:
            rows[self.line(row)].append(row)
        writing = defaultdict(set)
        for memory in truth.memories.values():
            for change in memory.changes:
                # The engine's own sums into `.grad` are listed only where they do harm.
                by_a_call = change.time in memory.used
                if change.time >= self.since and change.after > change.before and by_a_call:
                    writing[truth.line_at(change.time)].add(truth.run_at(change.time))
        runs = Counter(m.line for m in truth.moments[self.since :] if not m.resumed)
        for line, times in writing.items():
            if (total := sum(row["count"] for row in rows[line])) < len(times):
                self.expect("operations", f"writing runs of {line}", total, len(times))
        harmful = {
            truth.line_at(time)
            for save in truth.saves
            for time in save.spoilt
            if time
            <= max(
                save.reads,
                default=truth.now if truth.passes[-1:] and truth.passes[-1].failed else -1,
            )
        }
        judged = all(node.saves is not None for node in self.nodes.values())
        for row in self.report["operations"]:
            if (line := self.line(row)) is None:
                continue
            if runs[line] and not row.get("inner") and row["count"] > runs[line]:
                self.expect("operations", f"runs of {row['label']}", row["count"], runs[line])
            if (
                judged
                and not row["harmless"]
                and "saved it" in row["verdict"]
                and line not in harmful
            ):
                self.differ("operations", f"{line} is called harmful")
        for save in truth.saves:
            line = truth.line_at(save.bumped) if save.refused else None
            if line and rows[line] and all(row["harmless"] for row in rows[line]):
                self.differ("operations", f"{line} is called harmless")

    def _check_steps(self):
        steps, nodes = self.report["steps"], self.report["nodes"]
        for index, node in self.nodes.items():
            spans_lines = "what follows" in steps[nodes[index]["step"]]["text"]
            if "site" in nodes[index] and not (node.leaf or spans_lines):
                self.times[nodes[index]["step"]].append(self.truth.run_of(node.time))
                line = self.line(steps[nodes[index]["step"]])
                self.expect(
                    "steps", f"line that adds {node.name}", line, self.truth.line_at(node.time)
                )
        for index, true in self.passes.items():
            own = [at for at, step in enumerate(steps) if step.get("backward") == index]
            visits = [self.nodes.get(node) for at in own for node in steps[at]["visits"]]
            if visits != true.ran:
                names = ([node and node.name for node in order] for order in (visits, true.ran))
                self.differ("steps", "backward runs {}, not {}".format(*reversed([*names])))
            fails = [at for at in own if steps[at].get("fails")]
            self.expect("steps", "failing step", fails, own[-1:] if true.failed else [])
            if own:
                self.times[own[0]].append({true.time})
        now = 0
        for index in sorted(self.times):
            times = [
                min((t for t in times if t >= now), default=None) for times in self.times[index]
            ]
            if None in times:
                self.differ("steps", f"too late: {steps[index]['text']}")
            else:
                now = min(times)
        for index, step in enumerate(steps):
            writes = [write for write in self.report["writes"] if write["step"] == index]
            if said := re.search(r"version (\d+) → (\d+)", step["text"]):
                versions = (writes[0]["before"], writes[-1]["after"]) if writes else None
                self.expect("steps", step["text"], (int(said[1]), int(said[2])), versions)

    def _check_save(self, shown, node, save):
        what = f"`{shown['slot']}` of {node.name} of {self.truth.line_at(node.time)}"
        steps = self.report["steps"]
        if "stale_at" in shown:
            if not save.spoilt:
                self.differ("saves", f"{what} is called stale")
            elif (line := self.line(steps[shown["stale_at"]])) and shown["stale_at"] in self.times:
                self.expect(
                    "saves", f"write that spoils {what}", line, self.truth.line_at(min(save.spoilt))
                )
        elif save.refused:
            self.differ("saves", f"{what} is not called stale")
        asked = [steps[at]["backward"] for at in shown.get("read_at", ())]
        ran = [index for index, one in self.passes.items() if node in one.ran]
        self.expect("saves", f"passes that read {what}", sorted(asked), ran)
        if "values" not in shown:
            return
        for change in shown.get("changes", ()):
            times = set().union(*self.times[change["step"]])
            after = [values for time, values in save.spoilt.items() if time in times]
            if after and not any(shows(change["values"], values) for values in after):
                self.expect("values", f"{what} after a write", change["values"], after[0].tolist())
        # Batch norm moves its statistics within the call that saves them.
        as_saved = [
            save.copy,
            *(
                [save.spoilt[save.time]]
                if save.time in save.spoilt and save.bumped != save.time
                else []
            ),
        ]
        if not any(shows(shown["values"], values) for values in as_saved):
            self.expect("values", f"saved {what}", shown["values"], save.copy.tolist())
        first_write = min(save.spoilt, default=self.truth.now)
        found = [values for time, values in save.reads.items() if time >= first_write]
        found = found or [save.copy, *save.spoilt.values()]
        printed = shown.get("found_values", shown["values"])
        if not any(shows(printed, values) for values in found):
            self.expect("values", f"found {what}", printed, found[-1].tolist())
