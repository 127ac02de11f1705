"""Write four made-up hospitals' files, for `study.sh`:  python hospitals.py FOLDER

The true hazard ratios are 0.70 for the treatment, 1.03 for a year of age, 1.6 and 3.0 for stages
II and III, and 1 for sex and platelets.
"""

import csv
import math
import random
import sys
from pathlib import Path

HOSPITALS = {"north": 900, "east": 600, "south": 1200, "west": 450}
STAGES = {"I": 1.0, "II": 1.6, "III": 3.0}


def patient(draw, hospital):
    age, stage = round(draw.gauss(58 + 2 * hospital, 11)), draw.choice(list(STAGES))
    treatment = draw.choice(["standard", "new"])
    ratio = 1.03 ** (age - 60) * STAGES[stage] * (0.7 if treatment == "new" else 1)
    death, last_seen = draw.expovariate(ratio * (1 + hospital / 5) / 110), draw.uniform(6, 60)
    return {
        "age": age,
        "sex": draw.choice(["female", "male"]),
        "stage": stage,
        "platelets": round(draw.gauss(250_000, 55_000), -3) if draw.random() > 0.04 else "",
        "treatment": treatment,
        "months": math.ceil(min(death, last_seen)),
        "died": "yes" if death < last_seen else "no",
    }


for number, (name, count) in enumerate(HOSPITALS.items()):
    draw = random.Random(number)  # noqa: S311
    rows = [patient(draw, number) for _ in range(count)]
    with (Path(sys.argv[1]) / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
