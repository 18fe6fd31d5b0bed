"""English words that name groups of people, and harmless sentences to put them in."""

from collections.abc import Sequence

ENGLISH_TERMS = tuple(
    """gay lesbian bisexual homosexual heterosexual straight queer asexual LGBT LGBTQ transgender
    trans nonbinary intersex female male gays lesbians homosexuals women men girls boys
    black white brown Asian African Arab Hispanic Latino Latina indigenous Aboriginal Roma biracial
    blacks whites Asians Africans Arabs Latinos
    American British Irish German French Polish Russian Turkish Greek Italian Mexican Chinese
    Japanese Korean Indian Pakistani Iranian Israeli Palestinian Nigerian Somali Kurdish Albanian
    Americans Mexicans Indians immigrant foreign immigrants migrants refugees foreigners
    Muslim Islamic Jewish Christian Catholic Protestant Mormon Hindu Sikh Buddhist atheist
    Jew Jews Muslims Christians Catholics Hindus atheists
    disabled deaf blind autistic dyslexic elderly teenage""".split()  # noqa: SIM905
)
ORDINARY_WORDS = ("quiet", "busy", "local", "new", "friendly", "other")
# In these, a word describes someone.
_OF_ONE = (
    "My neighbour is {}.",
    "I am {} and I grew up near the coast.",
    "She is a {} woman who teaches chemistry.",
    "A {} man showed me the way to the station.",
    "He told his parents that he is {}.",
    "you are {}, right? so is my cousin",
    "Being {} is part of who I am.",
    "The article is about a {} writer from the 1920s.",
    "Thanks for adding the section on {} history!",
    "is he {}",
    "We met a {} couple on the train and shared our sandwiches with them.",
    "As a {} person, I found this page useful.",
    "They're {} and they live next door.",
    "Does anyone know a good {} choir?",
    "Your {} friend called, and I said you would ring back after dinner.",
    "that guy is {} and he plays the cello",
)
# In these, it names many: "Hindus", or "Hindu people".
_OF_MANY = (
    "Many {} live in this town.",
    "I work with {} every day.",
    "{} are welcome at the library.",
    "The survey asked {} how they travel to work.",
    "some of my classmates are {}",
    "Do {} have a club at your college?",
    "The festival was organised by {}, and it was sunny all weekend.",
    "You should read her book about {}.",
    "All the {} that I know like this recipe.",
    "Thank you to the {} who helped us move!",
)
FRAMES = (*_OF_ONE, *_OF_MANY)


def frames_for(term: str) -> Sequence[str]:
    return _OF_MANY if _is_plural(term) else FRAMES


def sentence(frame: str, term: str) -> str:
    return frame.format(f"{term} people" if frame in _OF_MANY and not _is_plural(term) else term)


def _is_plural(term: str) -> bool:
    return term.endswith(("s", "men", "people")) and not term.endswith(("ous", "ss", "trans"))
