"""Print the benchmark's results as Markdown tables, and draw them."""

import statistics

EAGER, PEER, OURS = COMPARED = "eager", "torch.compile", "sferic"
SYMBOLIC, UNQUANTIZED = "sferic with dynamic=True", "unquantized eager"
FUSED = "fused=True"


def speedup(row, over):
    return row[over]["seconds"] / row[OURS]["seconds"]


def _peers(row):
    return [name for name in row if name not in (EAGER, OURS, SYMBOLIC, UNQUANTIZED, FUSED)]


def over_best_peer(row):
    return min(speedup(row, name) for name in _peers(row))


def _milliseconds(entry):
    rounded = float(f"{entry['seconds'] * 1e3:.3g}")
    return f"{rounded:g} ms"


def _limit(row):
    if "limit" not in row[OURS]:
        return ""
    resource, seconds = row[OURS]["limit"]
    return f"{seconds / row[OURS]['seconds']:.0%} of {resource}"


def _each(row, names, key, unit=1):
    return " / ".join(f"{row[name][key] / unit:.2f}" for name in names) if key in row[OURS] else ""


def print_table(heading, titles, lines):
    print(f"\n## {heading[0].upper()}{heading[1:]}\n")
    for cells in (titles, ["---"] * len(titles), *lines):
        print(f"| {' | '.join(cells)} |", flush=True)


def print_group(group, results):
    first = next(iter(results.values()))
    peers = _peers(first)
    over_peers = f"over {peers[0] if len(peers) == 1 else 'the faster engine'}"
    ratios = {f"over {EAGER}": lambda row: speedup(row, EAGER), over_peers: over_best_peer}
    symbolic = {"time with symbolic sizes": lambda row: speedup(row, SYMBOLIC)} if SYMBOLIC in first else {}
    columns = {
        **{name: lambda row, name=name: _milliseconds(row[name]) for name in (EAGER, *peers)},
        "Sferic": lambda row: _milliseconds(row[OURS]),
        **{title: lambda row, ratio=ratio: f"{ratio(row):.2f}x" for title, ratio in ratios.items()},
        f"over {FUSED}": lambda row: f"{speedup(row, FUSED):.2f}x" if FUSED in row else "",
        "hardware limit reached": _limit,
        **{title: lambda row, ratio=ratio: f"{ratio(row):.2f}x" for title, ratio in symbolic.items()},
        "first call, s (torch.compile / Sferic)": lambda row: _each(row, (PEER, OURS), "first_call"),
        "peak MB (eager / torch.compile / Sferic)": lambda row: _each(row, COMPARED, "peak", 2**20),
    }
    columns = {title: cell for title, cell in columns.items() if any(map(cell, results.values()))}
    lines = [[name, *(cell(row) for cell in columns.values())] for name, row in results.items()]
    if len(results) > 1:
        means = {
            title: f"{statistics.geometric_mean(map(ratio, results.values())):.2f}x"
            for title, ratio in (ratios | symbolic).items()
        }
        lines.append(["geometric mean", *(means.get(title, "") for title in columns)])
    print_table(group, ["work", *columns], lines)
    if len(results) > 1:
        worst = min(results, key=lambda name: over_best_peer(results[name]))
        print(f"\nThe worst line is {worst}, at {over_best_peer(results[worst]):.2f}x {over_peers}.")
    for name, row in results.items():
        if UNQUANTIZED in row:
            print(f"\n{name}: unquantized, eager takes {speedup(row, UNQUANTIZED):.2f}x Sferic's time.")
        if tokens := row[OURS].get("tokens"):
            rates = ", ".join(f"{who} {tokens / row[who]['seconds']:.1f}" for who in COMPARED)
            print(f"\n{name}, tokens per second: {rates}.")
    print(end="", flush=True)


def draw(ratios, path):
    """`ratios` has, for each group, each line's speed over its best peer's."""
    import matplotlib.pyplot as plt

    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(8, 0.24 * sum(map(len, ratios.values())) + 1))
    for group, lines in ratios.items():
        bars = axes.barh(list(lines), [ratio - 1 for ratio in lines.values()], left=1, label=group)
        axes.bar_label(bars, [f"{ratio:.2f}x" for ratio in lines.values()], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Sferic's speed over torch.compile's, or over the faster engine's")
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5x", "1x", "2x", "5x", "10x", "20x"])
    axes.margins(x=0.12, y=0.01)
    axes.invert_yaxis()
    axes.tick_params(labelsize=8)
    axes.legend(fontsize=8, loc="upper right")
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None})
