"""Shapley error by number of classifier calls, and the coverage of the intervals, beside shapiq's estimators.

The error is the geometric mean over games and seeds of ‖estimate − truth‖² / ‖truth‖².
"""

from collections import defaultdict

import numpy as np
from scipy.stats import gmean

import sdk
from benchmarks.baselines.reference_games import MAX_EXACT_CONCEPT_COUNT, ReferenceGame, load_games
from benchmarks.baselines.shapley import Estimator, create_shapiq_estimators
from benchmarks.harness.caching import load_or_compute
from benchmarks.harness.options import RESNET18, RESNET50, Options
from benchmarks.harness.reporting import print_heading, print_metric, print_percentage
from benchmarks.harness.requirements import check_installed

# Each game's classifier and concept count.
GAME_SETS = {
    "ResNets, 12 concepts": [(RESNET18, 12)] * 4 + [(RESNET50, 12)] * 2,
    "ViT-S/16, 11 concepts": [("vit_small_patch16_224.augreg_in21k_ft_in1k", 11)] * 3,
    "ResNet-18, 20 to 40 concepts": [(RESNET18, count) for count in (20, 24, 32, 40)],
}
BUDGETS = (32, 64, 128, 256, 512)
REFERENCE_BUDGET = 128
# The least ratio of a peer's error to Sidelight's at REFERENCE_BUDGET.
_EXACT_GAME_TARGETS = {"ShaplEIG": 8}
_LARGE_GAME_TARGETS = {"paired KernelSHAP": 4}

Curves = dict[str, dict[int, float]]
"""Each estimator's error by budget."""


def run_benchmark(options: Options) -> None:
    peers = create_shapiq_estimators() if check_installed("shapiq") else {}
    quick_sets = {"8 concepts": [(options.classifier, 8)], "13 concepts": [(options.classifier, 13)]}
    plots = {}
    for seed, (title, specifications) in enumerate(options.select(GAME_SETS, quick_sets).items(), 1):
        games = list(load_games(options, specifications, seed))
        print_heading(f"{title}: {len(games)} games")
        if specifications[0][1] <= MAX_EXACT_CONCEPT_COUNT:
            budgets = options.select(BUDGETS, (32, REFERENCE_BUDGET))
            plots[title] = report_errors(options, games, budgets, peers, _EXACT_GAME_TARGETS)
        else:  # each call runs the classifier, so one budget and one peer suffice
            selected_peers = {name: peers[name] for name in _LARGE_GAME_TARGETS if name in peers}
            report_errors(options, games, (REFERENCE_BUDGET,), selected_peers, _LARGE_GAME_TARGETS)
    if check_installed("matplotlib"):
        save_plot(options, plots)


def compute_relative_error(values: np.ndarray, game: ReferenceGame) -> float:
    """The result is at least 1e-30, so that an exact estimate has a logarithm."""
    return max(float(np.square(values - game.true_values).sum() / np.square(game.true_values).sum()), 1e-30)


def measure_sidelight(game: ReferenceGame, budget: int | None, seed: int) -> dict:
    result = sdk.shapley(game.evaluate, game.masks, budget, seed)
    is_covered = np.abs(result.values - game.true_values) <= result.errors
    return {"error": compute_relative_error(result.values, game), "is_covered": is_covered}


def measure_peer(estimator: Estimator, game: ReferenceGame, budget: int, seed: int) -> float:
    return compute_relative_error(estimator(game.evaluate, game.masks, budget, seed), game)


def report_errors(
    options: Options,
    games: list[ReferenceGame],
    budgets: tuple[int, ...],
    peers: dict[str, Estimator],
    min_ratios: dict[str, float],
) -> Curves:
    seeds = range(options.select(3, 1))
    curves: Curves = defaultdict(dict)
    for budget in (None, *budgets):
        # Sidelight's estimates are not cached, so that a change to the estimator shows.
        runs = [measure_sidelight(game, budget, seed) for game in games for seed in seeds]
        error = gmean([run["error"] for run in runs])
        print_metric(f"Sidelight, budget={budget}: error", error)
        if budget in (None, REFERENCE_BUDGET):
            is_covered = np.concatenate([run["is_covered"] for run in runs])
            print_percentage("  coverage of the 95% intervals", is_covered, (">=", 93), ("<=", 98))
        if budget:
            curves["Sidelight"][budget] = error
    reference_error = curves["Sidelight"][REFERENCE_BUDGET]

    for name, estimator in peers.items():
        is_slow = name == "ShaplEIG"  # one estimate takes minutes
        if is_slow and options.quick:
            continue
        for budget in (REFERENCE_BUDGET,) if is_slow else budgets:
            errors = [
                load_or_compute(
                    game.path.with_suffix("") / f"{name}-{budget}-{seed}.json",
                    measure_peer,
                    estimator,
                    game,
                    budget,
                    seed,
                )
                for game in games
                for seed in (seeds[:1] if is_slow else seeds)
            ]
            curves[name][budget] = gmean(errors)
            print_metric(f"{name}, budget={budget}: error", curves[name][budget])
        targets = [(">=", min_ratios[name])] if name in min_ratios else []
        ratio = curves[name][REFERENCE_BUDGET] / reference_error
        print_metric(f"  over Sidelight's, budget={REFERENCE_BUDGET}", ratio, "×", *targets)

    tanh_error = gmean([compute_relative_error(game.tanh_values, game) for game in games])
    print_metric("the paper's tanh surrogate: error", tanh_error)
    print_metric(f"  over Sidelight's at budget={REFERENCE_BUDGET}", tanh_error / reference_error, "×", (">=", 1))
    return curves


def save_plot(options: Options, plots: dict[str, Curves]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((4.2 * len(plots), 3.4), dpi=100, layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(plots), squeeze=False)[0], plots.items(), strict=True):
        for name, errors in curves.items():
            axes.loglog(list(errors), list(errors.values()), "o-", label=name)
        axes.set(title=title, xlabel="classifier calls", ylabel="relative squared error")
        axes.set_xticks(BUDGETS, map(str, BUDGETS))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8)
    figure.savefig(options.work_directory / "eeac_error.png")
