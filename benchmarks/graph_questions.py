"""Three invented graphs with model-written questions. The answers are computed from the records, with no SPARQL.

`university` is for development. `museum` and `league` are held out: do not look at their failures to change a rule.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

Record = dict[str, Any]
Case = tuple[str, str, Any]  # a kind, a question, and its answer: None if the graph does not have it

FIRST = "Anna Boris Clara David Elena Felix Greta Hugo Irene Jonas Karla Luis Maria Nils Olga Pavel".split()  # noqa: SIM905
LAST = "Adler Bauer Costa Duval Engel Ferrari Gomez Horvat Ivanov Jansen Keller Larsen Moreau Novak".split()  # noqa: SIM905


def _people(rng: random.Random, count: int) -> list[str]:
    return rng.sample([f"{first} {last}" for first in FIRST for last in LAST], count)


def _date(rng: random.Random, first: int, last: int) -> str:
    return f"{rng.randint(first, last)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"


def _named(kind: str, names: str | Iterable[str]) -> list[Record]:
    return [{"a": kind, "label": name} for name in (names.split(", ") if isinstance(names, str) else names)]


def _top(records: Iterable[Record], key: str, count: int = 1, lowest: bool = False) -> list[Record]:
    return sorted(records, key=lambda record: record[key], reverse=not lowest)[:count]


def _tally(records: Iterable[Record], key: str) -> Counter[str]:
    return Counter(_flat([record.get(key, []) for record in records]))


def _most(counts: dict[str, Any], pick: Callable[..., Any] = max) -> list[str]:
    return [name for name, count in counts.items() if count == pick(counts.values())]


def _having(records: Iterable[Record], **values: Any) -> list[Record]:
    return [one for one in records if all(_flat(want)[0] in _flat(one.get(key, [])) for key, want in values.items())]


def _all(records: Iterable[Record], key: str) -> list[Any]:
    return [record[key] for record in records if key in record]


def _flat(value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [cell for part in value for cell in _flat(part)]
    if isinstance(value, dict):
        return [value["label"]]
    return [str(value).lower() if isinstance(value, bool) else str(value)]


def _turtle(records: Sequence[Record]) -> str:
    nodes = {id(record): f":n{number}" for number, record in enumerate(records)}

    def term(key: str, value: Any) -> str:
        if isinstance(value, dict):
            return nodes[id(value)]
        return f":{value}" if key == "a" else json.dumps(value) + ("^^xsd:date" if key.endswith(("Date", "On")) else "")

    lines = ["@prefix : <http://example.org/> .", "@prefix xsd: <http://www.w3.org/2001/XMLSchema#> ."]
    for record in records:
        for key, values in record.items():
            relation = {"a": "a", "label": "<http://www.w3.org/2000/01/rdf-schema#label>"}.get(key, f":{key}")
            objects = values if isinstance(values, list) else [values]
            lines += [f"{nodes[id(record)]} {relation} {term(key, value)} ." for value in objects]
    return "\n".join(lines)


def _columns(records: Sequence[Record]) -> str:
    facts = (
        (one["label"], key, value) for one in records for key in one if key != "label" for value in _flat(one[key])
    )
    return "\n".join(f"{subject}\t{'type' if key == 'a' else key}\t{value}" for subject, key, value in facts)


def university() -> tuple[list[Record], list[Case]]:
    rng = random.Random(1)
    names = _people(rng, 72)
    faculties = _named("Faculty", "Physics, History, Computer Science, Biology")
    teachers, students = _named("Professor", names[:12]), _named("Student", names[12:])
    titles = (
        "Quantum Optics, Medieval Europe, Machine Learning, Genetics, Compilers, Roman Law, Ecology, Thermodynamics"
    )
    courses = _named("Course", f"{titles}, Databases, Cell Biology, Astronomy, The Cold War, Algorithms, Botany")
    for faculty, city in zip(faculties, ["Leiden", "Delft", "Leiden", "Utrecht"], strict=True):
        faculty |= {"city": city, "budget": rng.randrange(10**6, 10**7, 1000), "foundingYear": rng.randint(1850, 1990)}
    for n, teacher in enumerate(teachers):
        teacher |= {"worksFor": rng.choice(faculties), "salary": rng.randrange(50_000, 99_000, 100)}
        teacher |= {"hiredOn": _date(rng, 1995, 2022), "office": f"B{100 + n}", "tenured": n % 3 > 0}
        teacher |= {"mentor": teachers[n // 4]} if n > 2 else {}
    for course in courses:
        course |= {"taughtBy": rng.choice(teachers[:9]), "credits": rng.randint(2, 12)}
        course |= {"level": rng.choice(["Beginner", "Advanced"]), "durationHours": rng.randint(10, 90)}
    for student in students:
        student |= {"enrolledIn": rng.sample(courses, rng.randint(1, 3)), "birthDate": _date(rng, 1995, 2005)}
        student |= {
            "homeCountry": rng.choice(["Spain", "Italy", "Japan", "Sweden"]),
            "gpa": rng.randint(2000, 4000) / 1000,
        }
        student |= {"advisor": rng.choice(teachers)} if rng.random() < 0.8 else {}
    t, u, s = teachers[5], teachers[1], _having(students, advisor=teachers[5])[0]
    tn, un, sn = t["label"], u["label"], s["label"]
    genetics, physicists = _having(students, enrolledIn="Genetics"), _having(teachers, worksFor="Physics")
    taught, loads = _tally(courses, "taughtBy"), _tally(students, "enrolledIn")
    pay = {name: _all(_having(teachers, worksFor=name), "salary") for name in _tally(teachers, "worksFor")}
    cases: list[Case] = [
        ("path", "Who teaches Genetics?", courses[3]["taughtBy"]),
        ("path", f"What is the office of the advisor of {sn}?", t["office"]),
        ("path", f"What is {sn}'s advisor's salary?", t["salary"]),
        ("path", f"Who does {un} mentor?", _having(teachers, mentor=u)),
        ("path", f"Who mentors {tn}?", u),
        ("path", f"Who is mentored by {un}?", _having(teachers, mentor=u)),
        ("path", f"Who is the mentor of the mentor of {teachers[11]['label']}?", []),
        ("path", f"Which courses does {sn} take?", s["enrolledIn"]),
        ("path", f"When was {sn} born?", s["birthDate"]),
        ("path", f"In which city does {tn} work?", t["worksFor"]["city"]),
        ("path", f"How much does {tn} earn?", t["salary"]),
        ("path", f"Who supervises {sn}?", t),
        ("path", f"Where is {sn} from?", s["homeCountry"]),
        ("path", "Who is the lecturer of Botany?", courses[13]["taughtBy"]),
        ("path", "How long is the Compilers course?", courses[4]["durationHours"]),
        ("path", "How many credits is Ecology worth?", courses[6]["credits"]),
        (
            "path",
            f"Who works in the same faculty as {tn}?",
            [x for x in _having(teachers, worksFor=t["worksFor"]) if x is not t],
        ),
        ("linking", "who teaches thermodynamcs", courses[7]["taughtBy"]),
        ("linking", "Which Italian students attend Genetics?", _having(genetics, homeCountry="Italy")),
        ("class", "List all faculties.", faculties),
        ("class", "Show me the advanced courses.", _having(courses, level="Advanced")),
        ("class", "Which professors are tenured?", _having(teachers, tenured=True)),
        (
            "constraints",
            "Which students are enrolled in both Genetics and Botany?",
            _having(genetics, enrolledIn="Botany"),
        ),
        (
            "constraints",
            "Which students come from Spain or Japan?",
            [x for x in students if x["homeCountry"] in ("Spain", "Japan")],
        ),
        ("count", "How many students are there?", 60),
        ("count", f"How many students does {tn} advise?", len(_having(students, advisor=t))),
        ("count", "What is the number of Swedish students?", len(_having(students, homeCountry="Sweden"))),
        ("count", "How many different countries do the students come from?", 4),
        ("count", "How many professors teach more than one course?", sum(n > 1 for n in taught.values())),
        ("yes or no", f"Is {un} the mentor of {tn}?", True),
        ("yes or no", f"Does {tn} mentor {un}?", False),
        ("yes or no", f"Is {sn} a professor?", False),
        ("yes or no", f"Does {tn} earn more than {un}?", t["salary"] > u["salary"]),
        ("yes or no", "Is there a course with more than 12 credits?", False),
        ("yes or no", f"Was {tn} hired before 2010?", t["hiredOn"] < "2010"),
        ("yes or no", f"Do {tn} and {un} work for the same faculty?", t["worksFor"] is u["worksFor"]),
        ("comparison", "Which professors earn over 80,000?", [x for x in teachers if x["salary"] > 80_000]),
        ("comparison", "Which courses have at least 8 credits?", [x for x in courses if x["credits"] >= 8]),
        ("comparison", "Which students have a GPA between 3.0 and 3.2?", [x for x in students if 3 <= x["gpa"] <= 3.2]),
        ("comparison", "Which students were born in 2001?", [x for x in students if x["birthDate"][:4] == "2001"]),
        ("comparison", "Who was hired after March 2015?", [x for x in teachers if x["hiredOn"] >= "2015-04"]),
        ("comparison", "Which faculties were founded before 1950?", [x for x in faculties if x["foundingYear"] < 1950]),
        (
            "comparison",
            f"Which students are older than {sn}?",
            [x for x in students if x["birthDate"] < s["birthDate"]],
        ),
        ("comparison", "Which courses last longer than 50 hours?", [x for x in courses if x["durationHours"] > 50]),
        (
            "comparison",
            "Which professors have a salary above the average?",
            [x for x in teachers if x["salary"] > fmean(_all(teachers, "salary"))],
        ),
        ("negation", "Which students have no advisor?", [x for x in students if "advisor" not in x]),
        ("negation", "Which professors don't teach any course?", [x for x in teachers if x["label"] not in taught]),
        ("negation", "Who does not work for Physics?", [x for x in teachers if x["worksFor"]["label"] != "Physics"]),
        (
            "negation",
            "How many students in Genetics are not from Italy?",
            sum(x["homeCountry"] != "Italy" for x in genetics),
        ),
        ("most", "Who is the youngest student?", _top(students, "birthDate")),
        ("most", "Which faculty has the largest budget?", _top(faculties, "budget")),
        ("most", "Who is the best paid professor in Physics?", _top(physicists, "salary")),
        ("most", "Which course has the most students?", _most(loads)),
        ("most", "Who teaches the most courses?", _most(taught)),
        ("most", "What is the lowest GPA?", min(_all(students, "gpa"))),
        ("most", "Who teaches the longest course?", _top(courses, "durationHours")[0]["taughtBy"]),
        ("most", "Which professor was hired most recently?", _top(teachers, "hiredOn")),
        ("most", f"Who earns more, {tn} or {un}?", _top([t, u], "salary")),
        ("most", "What is the most common home country?", _most(_tally(students, "homeCountry"))),
        ("top k", "Top 3 students by GPA", _top(students, "gpa", 3)),
        ("top k", "Which two professors have the lowest salaries?", _top(teachers, "salary", 2, lowest=True)),
        ("top k", "Who is the second oldest student?", _top(students, "birthDate", 2, lowest=True)[1]),
        ("sum or mean", "What is the total budget of all faculties?", sum(_all(faculties, "budget"))),
        ("sum or mean", "What is the average salary in Physics?", fmean(_all(physicists, "salary"))),
        ("sum or mean", f"How many credits does {sn} take in total?", sum(_all(s["enrolledIn"], "credits"))),
        ("sum or mean", "What is the average number of students per course?", fmean(loads.values())),
        ("groups", "How many students are enrolled in each course?", list(loads.items())),
        ("groups", "What is the average salary per faculty?", [(name, fmean(each)) for name, each in pay.items()]),
        ("groups", "Which faculty has the highest average salary?", _most({k: fmean(v) for k, v in pay.items()})),
        ("groups", "Count the students by home country.", list(_tally(students, "homeCountry").items())),
        ("columns", f"What are the salary and office of {tn}?", [t["salary"], t["office"]]),
        ("columns", "List the faculties with their city and budget.", [(x, x["city"], x["budget"]) for x in faculties]),
        ("columns", "Give me the name and GPA of the students in Genetics.", [(x, x["gpa"]) for x in genetics]),
        ("unanswerable", f"When did {sn} die?", None),
        ("unanswerable", f"What is the salary of {sn}?", None),
        ("unanswerable", "Which students failed Genetics?", None),
        ("unanswerable", "How many female professors are there?", None),
        ("unanswerable", "Who teaches Organic Chemistry?", None),
        ("unanswerable", f"Who is the wife of {tn}?", None),
        ("unanswerable", "Who is the tallest student?", None),
    ]
    return [*faculties, *teachers, *students, *courses], cases


def museum() -> tuple[list[Record], list[Case]]:
    rng = random.Random(2)
    artists = _named("Artist", [*_people(rng, 17), "Beatrix Lindqvist"])
    museums = _named("Museum", "Harbour Gallery, Palazzo Verde, Northern Art Hall, Maison Bleue, Kunsthaus Amsel")
    moods, motifs = (
        ["Silent", "Golden", "Broken", "Distant", "Crimson", "Pale", "Frozen"],
        "Orchard Bridge Dancer Window Tide Lantern Meadow Tower",
    )
    works = _named("Artwork", [f"{mood} {motif}" for mood in moods for motif in motifs.split()])
    movements = _named("Movement", "Cubism, Impressionism, Surrealism, Expressionism")
    for place, city in zip(museums, ["Oslo", "Turin", "Oslo", "Lyon", "Basel"], strict=True):
        place |= {"locatedIn": city, "annualVisitors": rng.randrange(10**5, 10**6), "openedOn": _date(rng, 1880, 2005)}
        place |= {"ticketFee": rng.randint(500, 2500) / 100}
    for n, artist in enumerate(artists):
        artist |= {"birthDate": _date(rng, 1840, 1930), "movement": rng.choice(movements)}
        artist |= {"countryOfOrigin": rng.choice(["Norway", "Spain", "Mexico", "Poland"])}
        artist |= {"studentOf": artists[n // 3 - 1]} if n > 2 else {}
    for work in works:
        work |= {"createdBy": rng.choice(artists[2:]), "yearCompleted": rng.randint(1890, 1975)}
        work |= {
            "form": rng.choice(["Painting", "Painting", "Sculpture", "Etching"]),
            "heightCm": rng.randint(200, 3000) / 10,
        }
        work |= {"insuredValue": rng.randrange(10_000, 900_000, 100)}
        work |= {"exhibitedAt": rng.choice(museums)} if rng.random() < 0.85 else {}
    w = _having(works, exhibitedAt=museums[1])[0]
    a, b, lindqvist = w["createdBy"], artists[7], artists[-1]
    wn, an, bn = w["label"], a["label"], b["label"]
    own, verde, sculptures = (
        _having(works, createdBy=a),
        _having(works, exhibitedAt="Palazzo Verde"),
        _having(works, form="Sculpture"),
    )
    made, shown = _tally(works, "createdBy"), _tally(works, "exhibitedAt")
    worth = {name: sum(_all(_having(works, exhibitedAt=name), "insuredValue")) for name in shown}
    cases: list[Case] = [
        ("path", f"Who made {wn}?", a),
        ("path", f"Where is {wn} exhibited?", w["exhibitedAt"]),
        ("path", f"When was the creator of {wn} born?", a["birthDate"]),
        ("path", f"Who was {bn}'s teacher?", b["studentOf"]),
        ("path", f"How tall is {wn}?", w["heightCm"]),
        ("linking", "Which movement did Lindqvist belong to?", lindqvist["movement"]),
        ("linking", "How many visitors does Palazo Verde get per year?", museums[1]["annualVisitors"]),
        ("linking", "Name the Norwegian artists.", _having(artists, countryOfOrigin="Norway")),
        ("class", "What museums are there?", museums),
        ("class", "List all etchings.", _having(works, form="Etching")),
        (
            "constraints",
            "Which paintings by Spanish artists hang in the Harbour Gallery?",
            [
                x
                for x in _having(works, form="Painting", exhibitedAt="Harbour Gallery")
                if x["createdBy"]["countryOfOrigin"] == "Spain"
            ],
        ),
        (
            "constraints",
            "Which sculptures can be seen in Oslo?",
            [x for x in sculptures if x.get("exhibitedAt", {}).get("locatedIn") == "Oslo"],
        ),
        (
            "constraints",
            "Which artists from Mexico or Poland belong to Cubism?",
            [x for x in _having(artists, movement="Cubism") if x["countryOfOrigin"] in ("Mexico", "Poland")],
        ),
        ("count", f"How many artworks did {an} create?", len(own)),
        ("count", "How many sculptures does Palazzo Verde have?", len(_having(verde, form="Sculpture"))),
        (
            "count",
            "How many artists have works in Maison Bleue?",
            len(_tally(_having(works, exhibitedAt="Maison Bleue"), "createdBy")),
        ),
        ("yes or no", f"Did {an} create {wn}?", True),
        ("yes or no", f"Is {wn} exhibited at Maison Bleue?", False),
        ("yes or no", f"Was {artists[1]['label']} a student of {bn}?", False),
        ("yes or no", "Are there any museums in Lyon?", True),
        ("comparison", "Which artworks are taller than 250 cm?", [x for x in works if x["heightCm"] > 250]),
        ("comparison", "Which artists were born before 1880?", [x for x in artists if x["birthDate"] < "1880"]),
        (
            "comparison",
            "Which paintings were completed between 1920 and 1940?",
            [x for x in _having(works, form="Painting") if 1920 <= x["yearCompleted"] <= 1940],
        ),
        (
            "comparison",
            "Which museums attract more than half a million visitors?",
            [x for x in museums if x["annualVisitors"] > 500_000],
        ),
        ("negation", "Which artworks are not exhibited anywhere?", [x for x in works if "exhibitedAt" not in x]),
        ("negation", "Which museums are not in Oslo?", [x for x in museums if x["locatedIn"] != "Oslo"]),
        (
            "negation",
            "Which artists have not created any sculptures?",
            [x for x in artists if x["label"] not in _tally(sculptures, "createdBy")],
        ),
        ("most", "What is the most valuable painting?", _top(_having(works, form="Painting"), "insuredValue")),
        ("most", "Which museum is the cheapest to visit?", _top(museums, "ticketFee", lowest=True)),
        ("most", "Which artist created the most artworks?", _most(made)),
        ("most", "Which museum opened first?", _top(museums, "openedOn", lowest=True)),
        ("top k", "What are the three tallest sculptures?", _top(sculptures, "heightCm", 3)),
        ("top k", "List the 5 artworks with the highest insured value.", _top(works, "insuredValue", 5)),
        ("sum or mean", "What is the total insured value of the artworks in Palazzo Verde?", worth["Palazzo Verde"]),
        ("sum or mean", "What is the average height of a sculpture?", fmean(_all(sculptures, "heightCm"))),
        ("groups", "How many artworks does each museum exhibit?", list(shown.items())),
        ("groups", "For each museum, what is the total insured value of its artworks?", list(worth.items())),
        ("groups", "Which artists have created at least 5 artworks?", [name for name, n in made.items() if n >= 5]),
        ("columns", f"Give the height and insured value of {wn}.", [w["heightCm"], w["insuredValue"]]),
        (
            "columns",
            "Show the museums in Oslo with their ticket fee and opening date.",
            [(x, x["ticketFee"], x["openedOn"]) for x in _having(museums, locatedIn="Oslo")],
        ),
        ("unanswerable", f"Who stole {wn}?", None),
        ("unanswerable", f"How much does {wn} weigh?", None),
        ("unanswerable", "Which museums are closed on Mondays?", None),
        ("unanswerable", f"Where was {an} buried?", None),
    ]
    return [*artists, *museums, *works, *movements], cases


def league() -> tuple[list[Record], list[Case]]:
    rng = random.Random(3)
    names = [*_people(rng, 77), "Tomasz Wieczorek"]
    clubs = _named(
        "club", "Riverton Rovers, Ashford United, Kingsport Athletic, Millbrook Town, Eastvale Wanderers, Norcliff City"
    )
    grounds = _named("stadium", "Falcon Park, Old Quarry, Unity Arena, Beacon Field, Willow Lane, Granite Bowl")
    coaches, players = _named("coach", names[:6]), _named("player", names[6:])
    for ground, town in zip(grounds, ["Leeds", "Bristol", "Leeds", "Derby", "York", "Bristol"], strict=True):
        ground |= {"capacity": rng.randrange(8000, 60_000, 50), "town": town}
    for club, ground, coach in zip(clubs, grounds, coaches, strict=True):
        club |= {"home_stadium": ground, "coached_by": coach, "founded": rng.randint(1870, 1960)}
    for n, player in enumerate(players):
        player |= {
            "position": rng.choice(["goalkeeper", "defender", "midfielder", "striker"]),
            "goals": rng.randint(0, 300),
        }
        player |= {
            "nationality": rng.choice(["Brazil", "Denmark", "Ghana", "Portugal"]),
            "date_of_birth": _date(rng, 1988, 2006),
        }
        player |= {"weekly_wage": rng.randrange(2000, 90_000, 10)} | (
            {"plays_for": rng.choice(clubs)} if n % 12 else {}
        )
    p, q, wieczorek = players[1], players[2], players[-1]
    pn, qn = p["label"], q["label"]
    rovers, strikers = _having(players, plays_for="Riverton Rovers"), _having(players, position="striker")
    squads = _tally(players, "plays_for")
    wages = {name: fmean(_all(_having(players, position=name), "weekly_wage")) for name in _tally(players, "position")}
    cases: list[Case] = [
        ("path", f"Which club does {pn} play for?", p["plays_for"]),
        ("path", "Who coaches Ashford United?", coaches[1]),
        ("path", "What is the capacity of the home stadium of Millbrook Town?", grounds[3]["capacity"]),
        ("path", f"Who is the coach of {pn}'s club?", p["plays_for"]["coached_by"]),
        ("path", f"How many goals has {pn} scored?", p["goals"]),
        ("linking", "What position does Wieczorek play?", wieczorek["position"]),
        ("linking", "When was Kingsport Atheltic founded?", clubs[2]["founded"]),
        ("linking", "Who are the Danish goalkeepers?", _having(players, nationality="Denmark", position="goalkeeper")),
        ("class", "Which stadiums are there?", grounds),
        ("class", "Give me all the strikers.", strikers),
        ("constraints", "Which defenders play for Riverton Rovers?", _having(rovers, position="defender")),
        (
            "constraints",
            "Which Brazilian players have scored more than 200 goals?",
            [x for x in _having(players, nationality="Brazil") if x["goals"] > 200],
        ),
        ("constraints", "Which teams play in Leeds?", [clubs[0], clubs[2]]),
        ("count", "How many players does Ashford United have?", squads["Ashford United"]),
        (
            "count",
            "How many midfielders are from Ghana?",
            len(_having(players, position="midfielder", nationality="Ghana")),
        ),
        ("count", "How many clubs are in the league?", 6),
        ("yes or no", f"Does {pn} play for {p['plays_for']['label']}?", True),
        ("yes or no", f"Is {qn} a goalkeeper?", q["position"] == "goalkeeper"),
        ("yes or no", "Is Falcon Park bigger than Unity Arena?", grounds[0]["capacity"] > grounds[2]["capacity"]),
        ("yes or no", "Was Norcliff City founded after 1965?", False),
        ("comparison", "Which stadiums hold more than 30,000 people?", [x for x in grounds if x["capacity"] > 30_000]),
        (
            "comparison",
            "Which players were born after 1 June 2004?",
            [x for x in players if x["date_of_birth"] > "2004-06-01"],
        ),
        (
            "comparison",
            "Which strikers have a weekly wage below 40000?",
            [x for x in strikers if x["weekly_wage"] < 40_000],
        ),
        ("comparison", f"Who has more goals than {qn}?", [x for x in players if x["goals"] > q["goals"]]),
        ("negation", "Which players do not play for any club?", [x for x in players if "plays_for" not in x]),
        (
            "negation",
            "Which Riverton Rovers players are not from Portugal?",
            [x for x in rovers if x["nationality"] != "Portugal"],
        ),
        ("negation", "How many players are not strikers?", len(players) - len(strikers)),
        ("most", "Who scored the most goals?", _most({x["label"]: x["goals"] for x in players})),
        ("most", "What is the oldest club?", _top(clubs, "founded", lowest=True)),
        ("most", "Which club has the fewest players?", _most(squads, min)),
        ("most", "Who is the youngest player at Riverton Rovers?", _top(rovers, "date_of_birth")),
        ("top k", "Who are the top five earners?", _top(players, "weekly_wage", 5)),
        ("top k", "Which 2 stadiums have the smallest capacity?", _top(grounds, "capacity", 2, lowest=True)),
        (
            "sum or mean",
            "How many goals have the players of Riverton Rovers scored altogether?",
            sum(_all(rovers, "goals")),
        ),
        ("sum or mean", "What is the mean capacity of the stadiums?", fmean(_all(grounds, "capacity"))),
        ("groups", "What is the number of players per nationality?", list(_tally(players, "nationality").items())),
        ("groups", "Show the average weekly wage for each position.", list(wages.items())),
        ("groups", "Which clubs have more than 11 players?", [name for name, n in squads.items() if n > 11]),
        ("columns", f"What are the nationality and date of birth of {pn}?", [p["nationality"], p["date_of_birth"]]),
        ("columns", "List each club and its coach.", [(x, x["coached_by"]) for x in clubs]),
        ("unanswerable", f"How many red cards has {pn} received?", None),
        ("unanswerable", "Who owns Ashford United?", None),
        ("unanswerable", "Which players are injured?", None),
        ("unanswerable", "Which club won the cup in 2019?", None),
    ]
    return [*clubs, *grounds, *coaches, *players], cases


def is_exact(values: Iterable[str], gold: Iterable[str] | None) -> bool:
    """The same set of cells, with numbers to four places. Where the graph has no answer, none may be given."""

    def cells(texts: Iterable[str]) -> set[object]:
        return {round(float(text), 4) if re.fullmatch(r"-?\d+(\.\d+)?", text) else text for text in texts}

    return cells(values) == cells(gold or [])


def write(name: str, folder: Path) -> tuple[Path, list[tuple[str, str, list[str] | None]]]:
    """Write the graph `name` into `folder`: the league as three columns with no schema, the others as Turtle."""
    records, cases = {"university": university, "museum": museum, "league": league}[name]()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / (f"{name}.tsv" if name == "league" else f"{name}.ttl")
    path.write_text(_columns(records) if name == "league" else _turtle(records))
    return path, [(kind, text, None if answer is None else _flat(answer)) for kind, text, answer in cases]
