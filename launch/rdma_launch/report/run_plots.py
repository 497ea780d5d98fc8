"""The plots of one run, or of several on the same axes."""

from collections.abc import Sequence

from rdma_launch.report import words
from rdma_launch.report.plots import COLOURS, GREY, RED, Curve, Key, Plot, line_plot, stacked_plot
from rdma_launch.report.run import Run
from rdma_launch.report.steps import OTHER_STAGE
from rdma_launch.report.summary import AGGREGATION_TARGET_S
from rdma_launch.report.traffic import TARGET_PERCENT, Usage
from rdma_launch.verl.metrics import CURVES, LOSS, NCCL_TIME, STAGES

# The two that take most of a step get the two clearest colours.
_STAGE_ORDER = list(dict.fromkeys(["Generation", "Actor update", *STAGES.values()]))
STAGE_COLOURS = {**dict(zip(_STAGE_ORDER, COLOURS, strict=True)), OTHER_STAGE: GREY}


def training_plots(runs: Sequence[Run], colours: Sequence[str] = COLOURS) -> tuple[list[Plot], list[Plot]]:
    """Return the plots of reward, loss and step time, and then the rest. Grey runs stay in the background."""

    def curves(name: str, factor: float = 1) -> list[Curve]:
        found = []
        for run, colour in zip(runs, colours, strict=False):
            column = run.steps.columns[name] if factor == 1 else [it and it * factor for it in run.steps.columns[name]]
            found.append(Curve(run.label, run.steps.numbers, column, colour, one_of_many=len(runs) > 2))
        return found

    restarts = {Key("new attempt", GREY, dashed=True): runs[0].steps.restarts} if len(runs) == 1 else {}
    gaps = {Key("NaN or missing", RED): runs[0].steps.gaps} if len(runs) == 1 else {}
    main = [
        line_plot("Reward", curves("reward"), marks={**restarts, **gaps}),
        line_plot("Loss", curves(LOSS), marks={**restarts, **gaps}),
        line_plot("Step time (s)", curves("step_time_s"), text=words.duration, from_zero=True, marks=restarts),
    ]
    target = (AGGREGATION_TARGET_S * 1e3, "target on RDMA hardware")
    rest = [
        *(_validation(name, runs, colours) for name in sorted({it for run in runs for it in run.steps.validations})),
        line_plot("Gathering the rewards (ms)", curves("aggregation_time_s", 1e3), from_zero=True, target=target),
        line_plot("NCCL communication (s)", curves(NCCL_TIME), text=words.duration, from_zero=True),
        *(line_plot(title, curves(key)) for key, title in CURVES.items()),
    ]
    return list(filter(None, main)), list(filter(None, rest))


def stage_plot(run: Run, longest_s: float) -> Plot | None:
    """Plot each step's stages. `longest_s` is the page's longest mean step, so that two runs get much one scale."""
    numbers = [run.steps.numbers[index] for index in run.steps.warm]
    curves = [Curve(name, numbers, it, STAGE_COLOURS[name]) for name, it in run.steps.stages.items()]
    return stacked_plot("Each step's stages (s)", curves, words.duration, longest_s) if curves else None


def usage_plot(run: Run, usage: Usage) -> Plot | None:
    """Plot how busy the links were, from the program's start."""
    last_s = usage.times_s[-1]
    x_name, per_x = ("seconds", 1) if last_s < 600 else ("minutes", 60) if last_s < 6 * 3600 else ("hours", 3600)
    unit, factor = ("Mb/s", 1e3) if usage.unit == "Gb/s" and usage.peak < 1 else (usage.unit, 1)
    times = [seconds / per_x for seconds in usage.times_s]
    peaks, means = ([value and value * factor for value in values] for values in (usage.peaks, usage.means))
    busiest = Curve("busiest node, at its peak", times, peaks, COLOURS[3])
    links = "TCP interface" if usage.kind == "tcp" else "Soft-RoCE ports" if run.nodes.soft_roce else "RDMA ports"
    return line_plot(
        f"{links} ({'% of their rate' if unit == '%' else unit})",
        [busiest, Curve("mean of the nodes", times, means, COLOURS[2])],
        x_name=f"{x_name} since the program started",
        x_text=lambda x: words.duration(x * per_x),
        text=lambda y: words.rate(y / factor, usage.unit),
        x_from=0,
        from_zero=True,
        target=(TARGET_PERCENT, f"{TARGET_PERCENT}% target") if unit == "%" else None,
    )


def _validation(name: str, runs: Sequence[Run], colours: Sequence[str]) -> Plot | None:
    curves = [
        Curve(run.label, list(scores), list(scores.values()), colour, one_of_many=len(runs) > 2)
        for run, colour in zip(runs, colours, strict=False)
        if (scores := run.steps.validations.get(name))
    ]
    return line_plot(f"Validation: {name}", curves)
