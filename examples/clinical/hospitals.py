"""Write four made-up hospitals' raw exports, for `study.sh`:  python hospitals.py FOLDER

Sicker patients get the new treatment more often, so it looks worse than it is. Within a hospital,
the true hazard ratios are 0.70 for the treatment, 1.03 for a year of age, 1.6 and 2.5 for stages II
and III, 1.5 for a doubling of creatinine, and 1 for sex. Each hospital writes its file its own way.
"""

import csv
import math
import random
import sys
from datetime import date, timedelta
from pathlib import Path

# Each has its patients, its separator, its way to write a date, and its word for a missing value.
HOSPITALS = {
    "north": (900, ",", "%Y-%m-%d", ""),
    "east": (600, ";", "%d.%m.%Y", "NA"),
    "south": (1200, ",", "%d/%m/%Y", ""),
    "west": (450, ",", "%Y-%m-%d", "n/a"),
}
STAGES = {"I": 1.0, "II": 1.6, "III": 2.5}
FIRST_DAY, LAST_DAY = date(2016, 1, 1), date(2023, 12, 31)


def patient(draw, hospital, day_format, missing):
    age, stage = round(draw.gauss(60 + 2 * hospital, 11)), draw.choice(list(STAGES))
    creatinine = round(85 * 2 ** draw.gauss(0, 0.4))
    risk = 1.03 ** (age - 62) * STAGES[stage] * 1.5 ** math.log2(creatinine / 85)
    is_new = draw.random() < 1 / (1 + (2 - hospital / 4) / risk**0.9)
    diagnosed = FIRST_DAY + timedelta(draw.randrange(5 * 365))
    death = draw.expovariate(risk * (0.7 if is_new else 1) * (1 + hospital / 5) / 4000)
    last_seen = min((LAST_DAY - diagnosed).days, draw.expovariate(1 / 6000))
    return {
        "record": f"{hospital}-{draw.randrange(10**8):08}",
        "age": age,
        "sex": draw.choice(["female", "male"]),
        "stage": stage if draw.random() > 0.08 else "IV",
        "creatinine": creatinine if draw.random() > 0.04 else missing,
        "treatment": "new" if is_new else "standard",
        "diagnosed": diagnosed.strftime(day_format),
        "last_seen": (diagnosed + timedelta(math.ceil(min(death, last_seen)))).strftime(day_format),
        "died": "yes" if death < last_seen else "no",
    }


for number, (name, (count, separator, *manner)) in enumerate(HOSPITALS.items()):
    draw = random.Random(number)  # noqa: S311
    rows = [patient(draw, number, *manner) for _ in range(count)]
    with (Path(sys.argv[1]) / f"{name}.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], delimiter=separator)
        writer.writeheader()
        writer.writerows(rows)
