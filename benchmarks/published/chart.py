"""The chart of every row's speed over its fastest peer."""

_BLUE, _RED, _GREY = "#1f5fa8", "#c8401e", "#777777"
_TICKS = (0.125, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8, 16)


def draw(groups, path, metadata):
    """`groups` maps a title to its rows. There is a panel for each thread count."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

    rows = [row for own in groups.values() for row in own]
    lines = [
        line
        for title, own in groups.items()
        for line in [(None, title), *dict.fromkeys((row.group, row.name) for row in own)]
    ]
    counts = sorted({row.threads for row in rows})
    figure = Figure((10, 1.3 + 0.17 * len(lines)), layout="constrained")
    panels = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)[0]
    for row in rows:
        panel, speed = panels[counts.index(row.threads)], row.best
        place, colour = lines.index((row.group, row.name)), _BLUE if speed.ratio >= 1 else _RED
        panel.barh(place, speed.ratio - 1, 0.65, 1, color=colour, alpha=0.75)
        panel.hlines(place, speed.lower_quartile, speed.upper_quartile, "black", linewidth=0.8)
        panel.plot(row.untuned.ratio, place, "o", color="black", markerfacecolor="white", ms=3.5)

    _, most = panels[0].get_xlim()
    ratios = [s.lower_quartile for row in rows for s in (row.tuned, row.untuned) if s]
    for panel, count in zip(panels, counts):
        panel.set_xscale("log")
        panel.set_xticks(_TICKS, [f"{tick:g}x" for tick in _TICKS], fontsize=8)
        panel.minorticks_off()
        panel.set_xlim(min(0.7, *ratios) / 1.1, max(2.1, most))
        panel.axvline(1, color=_GREY, linewidth=0.8)
        panel.grid(color="#e6e6e6", linewidth=0.5)
        panel.set_axisbelow(True)
        panel.tick_params(length=0, labeltop=True, labelsize=8)
        panel.set_title(f"{count} thread" + "s" * (count > 1), fontsize=10)
    panels[0].set_yticks(range(len(lines)), [name for _, name in lines])
    panels[0].set_ylim(len(lines) - 0.3, -0.7)
    for label, (group, _) in zip(panels[0].get_yticklabels(), lines):
        label.set_fontweight("normal" if group else "bold")
    keys = {
        "faster than the fastest peer": Line2D([], [], color=_BLUE, alpha=0.75, linewidth=7),
        "slower": Line2D([], [], color=_RED, alpha=0.75, linewidth=7),
        "quartiles": Line2D([], [], color="black", linewidth=0.8),
        "untuned": Line2D([], [], color="black", marker="o", mfc="white", ms=3.5, linewidth=0),
    }
    figure.legend(keys.values(), keys, loc="outside upper center", ncols=4, frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "tvmops"}):
        figure.savefig(path, metadata=metadata)
