"""Short stories from a small grammar: a text that a model can learn to write in a minute."""

import random
import re

# `<name>` is one of that rule's choices. `{name}` is too, but stays the same through a story.
_GRAMMAR = {
    "story": "<opening> <habit> <event> <feeling> <plan> <help> <ending>"
    "|<opening> <event> <feeling> <help> <outing> <ending>"
    "|<opening> <habit> <outing> <event> <plan> <help> <ending>",
    "opening": "Once upon a time, a <quality> {hero} lived <home>."
    "|There was once a <quality> {hero} who lived <home>."
    "|Long ago, a <quality> {hero} had a house <home>.",
    "habit": "Every <time>, the {hero} went to the <place> to <pastime>."
    "|The {hero} liked to <pastime>, and to <pastime> with the {friend}."
    "|The {hero} had a <colour> {thing}, and took it to the <place> every <time>.",
    "event": "One <weather> <time>, the {hero} could not find the {thing}."
    "|One day, the wind blew the {hero}'s {thing} into the <place>."
    "|Then, one <weather> <time>, the {hero} lost a <colour> {thing} near the <place>.",
    "feeling": "The {hero} was very <sad>, and sat down to think."
    "|The {hero} looked <where> and <where>, but it was not there."
    '|"What shall I do now?" said the <sad> {hero}.',
    "plan": "So the {hero} <went> to the <place> to ask the {friend} for help."
    '|"Have you seen my {thing}?" the {hero} asked the <quality> {friend}.'
    "|Soon a <quality> {friend} <went> by, and stopped to say hello.",
    "help": '"Do not be <sad>," said the {friend}. "We will look for it together." <finding>'
    '|"I think I saw it <where>," said the {friend}. <finding>'
    "|The {friend} smiled, and came to help. <finding>",
    "finding": "At last they found the {thing} <where>."
    "|They looked all <time>, and there it was, <where>!",
    "outing": "The two friends <went> to the <place>, and shared some <food>."
    "|When the sun came out, they <went> to the <place> to <pastime>.",
    "ending": "The {hero} was so <glad>, and gave the {friend} some <food>."
    "|From that day on, the {hero} and the {friend} were the best of friends."
    "|Then they <went> home, and were <glad> for the rest of the <time>.",
    "hero": "fox|rabbit|mouse|bear|cat|duck|girl|boy",
    "friend": "frog|horse|dog|bird|goat|farmer|turtle",
    "thing": "hat|ball|kite|book|key|boat|drum|scarf",
    "quality": "little|kind|clever|brave|quiet|young|sleepy|friendly",
    "colour": "red|blue|green|yellow|white",
    "home": "by the sea|in the forest|on a hill|near the river|at the edge of a village",
    "place": "river|garden|market|meadow|forest|lake|bridge",
    "where": "under the bed|behind the door|in the tall grass|under a tree|beside the well",
    "pastime": "sing|dance|play|read|pick flowers|watch the clouds|tell stories",
    "time": "morning|evening|day|night|afternoon",
    "weather": "cold|rainy|windy|bright|warm",
    "went": "walked|ran|hurried|went",
    "food": "apples|bread|honey|cake|berries|warm soup",
    "sad": "sad|worried|tired|afraid",
    "glad": "happy|glad|cheerful",
}


def text(count: int = 1500) -> str:
    """Always the same stories, one to a line."""
    generator = random.Random(0)

    def expand(rule: str, cast: dict[str, str]) -> str:
        choices = _GRAMMAR[rule].split("|")
        # Only `random` is promised to give the same numbers in every version of Python.
        choice = choices[int(generator.random() * len(choices))]
        return re.sub(r"<(\w+)>", lambda found: expand(found[1], cast), choice).format_map(cast)

    def story() -> str:
        return expand("story", {role: expand(role, {}) for role in ("hero", "friend", "thing")})

    return "".join(f"{story()}\n" for _ in range(count))
