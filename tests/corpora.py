"""Generated data, and a tiny real transformer that can read it."""

import gzip

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import Trainer

from lightning_mil.bags import BagSet, offsets_of
from lightning_mil.data import TableDataModule
from lightning_mil.model.scoring import evaluate
from lightning_mil.schema import Schema
from lightning_mil.targets import Target, Targets
from lightning_mil.tasks.steps.reinforce import Reinforce

FILLER = [f"w{number}" for number in range(60)]
SIGNALS = {"cat": "purr", "dog": "bark", "owl": "hoot"}
OTHER_WORDS = ["great", "awful", "acting", "music", "the", "was", "."]


def write_encoder(folder, seed=0, width=32):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

    words = ["[PAD]", "[UNK]", "[CLS]", *FILLER, *SIGNALS.values(), *OTHER_WORDS]
    tokenizer = Tokenizer(models.WordLevel({w: n for n, w in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="[PAD]").save_pretrained(folder)
    torch.manual_seed(seed)
    sizes = {"hidden_size": width, "intermediate_size": 32, "max_position_embeddings": 32}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=2, num_attention_heads=2, **sizes)
    BertModel(config).save_pretrained(folder)
    return str(folder)


def filler(random, n_words=4):
    return " ".join(random.choice(FILLER, n_words))


def posts(n_bags=60, size=8, classes=("cat", "dog"), seed=0):
    """Two texts of each bag give its class away."""
    random = np.random.default_rng(seed)
    rows = []
    for bag in range(n_bags):
        label = classes[bag % len(classes)]
        for witness in random.permutation(size + bag % 3) < 2:
            text = filler(random) + f" {SIGNALS[label]}" * 4 * int(witness)
            rows.append((f"u{bag}", text, label, int(witness), "ab"[bag // 2 % 2]))
    return pd.DataFrame(rows, columns=["bag", "text", "label", "witness", "site"])


def streams(n_bags, size=12, seed=0):
    """Every other person is sometimes rude. Two posts share each time."""
    random, rows = np.random.default_rng(seed), []
    for bag in range(n_bags):
        for place, rude in enumerate((random.permutation(size) < 3) & bool(bag % 2)):
            text = filler(random) + " awful" * 4 * int(rude)
            rows.append((f"u{bag}", text, ("calm", "rude")[bag % 2], place // 2))
    return pd.DataFrame(rows, columns=["bag", "text", "label", "at"])


def points(n_bags=200, size=12, seed=0):
    """Numeric instances. Every other bag hides two that lie far out along ``f0``."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(n_bags * size, 8))).add_prefix("f")
    bag = np.arange(n_bags).repeat(size)
    witness = (bag % 2 == 1) & (np.tile(np.arange(size), n_bags) >= size - 2)
    table["f0"] += 5 * witness
    return table.assign(bag=bag, label=bag % 2, witness=witness.astype(int))


def point_data(table=None, **options):
    table = points() if table is None else table
    return TableDataModule(table, features="f*", witness="witness", **{"seed": 0} | options)


def reviews(n=240, seed=0):
    """Documents whose sentences mostly agree with the label."""
    random = np.random.default_rng(seed)
    rows = []
    for number in range(n):
        words = random.choice(["awful", "great"], 5, p=[[0.8, 0.2], [0.2, 0.8]][number % 2])
        text = "<br /><br />".join(f"{filler(random, 2)} was {word} {word} ." for word in words)
        split = "test" if number >= n * 0.75 else "train"
        rows.append((text, number % 2, 2 + 7 * (number % 2), split, f"tt{number // 4}"))
    return pd.DataFrame(rows, columns=["text", "label", "rating", "split", "movie_id"])


def comments(n=5000, seed=0):
    random = np.random.default_rng(seed)
    toxic = random.random(n) < 0.1
    texts = [filler(random, 2) + " awful awful" * int(flag) for flag in toxic]
    return pd.DataFrame({"comment_text": texts, "toxic": toxic.astype(int)})


def participants(n=40, seed=0):
    random = np.random.default_rng(seed)
    table = pd.DataFrame({"id": [f"p{number}" for number in range(n)]})
    table["text"] = [[filler(random, 2) for _ in range(21)] for _ in range(n)]
    for name in ("Care", "Fairness", "Loyalty", "Authority", "Purity"):
        table[name] = random.uniform(0, 5, n).round(2)
    return table


def write_congress(folder, n_people=24):
    """Two Congresses in the hein-daily layout, one of them gzipped, and a file of birthdays."""
    random = np.random.default_rng(0)
    folder.mkdir()
    ages = ["congress,chamber,firstname,lastname,birthday,state"]
    for congress, opener, suffix in ((108, open, ""), (109, gzip.open, ".gz")):
        speeches = ["speech_id|speech"]
        speakers = ["speakerid|speech_id|lastname|firstname|chamber|state|gender|party"]
        for person in range(n_people):
            name, born = "NAME" + chr(65 + person), 1970 - 15 * (person % 4)
            ages.append(f"{congress},house,Ann,{name.title()},{born}-06-01,NY")
            traits = f"{name}|ANN|H|NY|{'FM'[person // 2 % 2]}|{'DR'[person % 2]}"
            for _ in range(22):
                speech_id = f"{congress}{len(speeches):07}"
                speeches.append(f'{speech_id}|{filler(random)} | "caf\xe9 \u2019')
                speakers.append(f"{congress}{10000 + person}0|{speech_id}|{traits}")
        files = {f"speeches_{congress}": speeches, f"{congress}_SpeakerMap": speakers}
        for stem, lines in files.items():
            with opener(folder / f"{stem}.txt{suffix}", "wb") as file:
                file.write("\n".join(lines).encode("cp1252"))
    (folder / "ages.csv").write_text("\n".join(ages))
    return folder


def random_bags(sizes, n_features=8, n_classes=2, seed=0):
    random, n = np.random.default_rng(seed), sum(sizes)
    targets = np.arange(len(sizes)) % n_classes if n_classes else random.normal(size=len(sizes))
    features = torch.from_numpy(random.normal(size=(n, n_features)).astype(np.float32))
    keys = random.integers(-(2**62), 2**62, n)
    rows, ids = np.arange(n), np.arange(len(sizes)).astype(str).astype(object)
    return BagSet(features, rows, keys, None, rows, offsets_of(sizes), targets, ids, ids)


def plain_trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**{"accelerator": "cpu", "enable_model_summary": False} | quiet | options)


def trained(task, data, **options):
    plain_trainer(**options).fit(task, data)
    return task


def network_of(task):
    return task.model.only.network


def scores_of(task, data):
    return evaluate(task.model, "test", data.split.corpus, data.view().bags("test"))


def built(task, bags, n_classes=2):
    task.build(Schema(Targets([Target.from_stored("abcd"[:n_classes])]), bags.features.shape[1]))
    task.model.fit_statistics(bags)
    return task.eval()


def reinforce_step(task, bags):
    """Of a task that is built, without a Trainer."""
    return Reinforce(task, task.networks, bags, policy_epochs=0)


def people(n=150, bags_each=1, seed=0):
    """``pet`` shows in two texts, and ``mood`` in two others. ``age`` follows ``site`` alone."""
    random, rows = np.random.default_rng(seed), []
    for person in range(n):
        pet, site, level = ("cat", "dog")[person % 2], random.choice(["a", "b"]), random.integers(5)
        mood, age = level + random.normal(0, 0.5), 30 + 20 * (site == "b") + random.normal(0, 3)
        for bag in range(bags_each):
            texts = [filler(random) for _ in range(7)]
            for place in (0, 1):
                texts[place] += f" {SIGNALS[pet]}" * 4
                texts[place + 2] += " great" * level + " awful" * (4 - level)
            texts[4] += " music" * 3 * int(site == "b")
            about = (f"p{person}-{bag}", f"p{person}", pet, round(mood, 2), round(age), site)
            rows += [(*about, text) for text in random.permutation(texts)]
    return pd.DataFrame(rows, columns=["bag", "person", "pet", "mood", "age", "site", "text"])


def write_negotiations(folder, n_people=40):
    """In the layout of CaSiNo. Each person has three dialogues, and thanks when satisfied."""
    random, bags = np.random.default_rng(0), np.arange(3 * n_people)
    is_content, person = random.random(len(bags)) < 0.5, bags // 3
    people = pd.DataFrame({"bag": bags, "person": person, "age": 20 + person})
    people["dialogue"] = random.permutation(len(bags)) // 2
    people["gender"] = np.where(person % 2, "female", "male")
    people["satisfaction"] = np.where(is_content, "Extremely satisfied", "Undecided")
    people.assign(points_scored=15 + 5 * is_content).to_csv(folder / "people.csv", index=False)
    texts = [f"{'thanks' if own else 'no'} for the {filler(random, 2)}" for own in is_content]
    pd.DataFrame({"bag": bags, "text": texts}).to_parquet(folder / "turns.parquet")
    turns = people[["bag", "dialogue"]].merge(pd.DataFrame({"turn": [0, 1]}), "cross")
    phrases = {"small_talk": "hello", "self_need": "I need it", "vouch_fair": "be fair"}
    kinds = random.choice([*phrases], len(turns))
    turns = turns.assign(id=turns.index, **{code: 1 * (kinds == code) for code in phrases})
    turns["text"] = [f"{phrases[kind]}, {filler(random, 3)}" for kind in kinds]
    turns.to_parquet(folder / "strategies.parquet")
