"""The OTA paper's three ablation studies.

    python -m experiments.studies.ota_paper radius|k|solver --out runs/study [--coco PATH]

With --coco they run at full size, on `ota-fcos-r50`; that has not been run. Without it they train
`fcos-mini` briefly on generated scenes.
"""

import argparse
from dataclasses import replace

import ota_jax as oj


def build_radius_assigners(r: int) -> dict[str, oj.Assigner]:
    """Return ATSS, PAA and OTA, each with r² candidates per level."""
    return {
        f"atss-r{r}": oj.ATSS(prior=oj.NearestAnchors(r=r)),
        f"paa-r{r}": oj.PAA(k=r**2),
        f"ota-r{r}": oj.OTA(prior=oj.CenterWindow(radius=r / 2, margin=0.01, rescue=True)),
    }


STUDIES: dict[str, dict[str, oj.Assigner]] = {
    "radius": build_radius_assigners(3) | build_radius_assigners(5) | build_radius_assigners(7),
    "k": {f"k{k}": oj.OTA(k=oj.FixedK(k)) for k in (1, 5, 10, 20)} | {"dynamic": oj.OTA()},
    "solver": {
        "sinkhorn": oj.OTA(),
        "top-k": oj.SimOTA(prior=oj.OTA.prior, cost=oj.OTA.cost, k=oj.OTA.k),
    },
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=list(STUDIES))
    parser.add_argument("--out", required=True)
    parser.add_argument("--coco", metavar="PATH", help="a COCO 2017 directory, or tfds:coco/2017")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    oj.tune_process()
    recipe = (
        oj.recipe("ota-fcos-r50") if arguments.coco else oj.recipe("fcos-mini").set("steps", 400)
    )
    recipes = {
        name: replace(recipe, assigner=assigner)
        for name, assigner in STUDIES[arguments.study].items()
    }
    data, validation = oj.open_training(arguments.coco or "generated")
    oj.compare(recipes, data, validation, arguments.out, arguments.seeds, oj.Options(pictures=0))


if __name__ == "__main__":
    main()
