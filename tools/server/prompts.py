"""The texts to synthesize. The sentences differ, so that a response cache cannot lower a time.

The prose has no number, name or word with regional spellings, which a recognizer could write in several ways.
"""

FIRST_SENTENCE = "The morning train left the station a little late."
WARM_SENTENCES = (
    "A cold wind came down from the hills that evening.",
    "She put the old letters back into the wooden box.",
    "We walked along the river until the sun went down.",
)
LAST_SENTENCES = (
    "The lights in the village were still on at midnight.",
    "He opened the window and looked out at the garden.",
    "They found a small table at the back of the kitchen.",
)
PASSAGE = (
    "The market opens early on the first day of the week. Farmers bring apples and bread from the valley. "
    "By noon the square is full of people and noise. In the evening only the birds are left in the street."
)
# Just under the 4,096 characters that OpenAI's API accepts. Distinct sentences align unambiguously.
LONG_PROMPT = """\
Last summer my sister decided to build a boat.
She had never made anything larger than a kitchen chair.
Our father told her that the idea was completely foolish.
The next morning he drove into town and bought the wood.
They cleared a space behind the house and started working.
At first the project moved forward very slowly.
Every board had to be measured and cut by hand.
Some of the pieces were too short and went into the fire.
A friendly carpenter offered to lend them better tools.
He also explained how to bend the planks with steam.
After a month the frame looked like the bones of a giant fish.
Children stopped on their way to school to ask questions.
My mother carried coffee across the yard each afternoon.
Then a terrible storm arrived in the middle of the night.
Heavy branches fell on the roof and broke several windows.
We ran outside with blankets to protect the unfinished work.
Luckily the damage was smaller than we had feared.
The repairs took most of the following week.
When the weather improved it was time to choose the paint.
My brother wanted something bright and cheerful.
The rest of the family preferred a simple dark green.
We argued about it during dinner and finally voted.
An old woman from the church agreed to make the sail.
She refused to accept any money for her trouble.
Instead she asked for a ride around the island.
By the end of the season almost everything was ready.
The only remaining problem was getting down to the water.
Our car was much too weak to pull such a heavy load.
A farmer came to the rescue with his new tractor.
Half the village followed us along the narrow road.
Somebody had brought a trumpet and played it badly.
The dogs barked and chased each other through the crowd.
At the beach we waited quietly for the tide to rise.
My sister was so nervous that she could hardly speak.
Strong arms pushed the boat across the wet sand.
For a moment it leaned dangerously to the left.
Then it floated upright and the people began to cheer.
We packed sandwiches and a large bottle of orange juice.
A gentle breeze carried us away from the shore.
The houses behind us grew smaller with every minute.
White clouds drifted slowly over the distant mountains.
I held the map while my brother watched for rocks.
Near the bridge a fisherman waved his hat at us.
He shouted a warning that nobody could understand.
Soon afterwards we noticed water around our shoes.
There was a tiny crack just under the front seat.
Father calmly filled it with a piece of his shirt.
We emptied the bottom with cups and continued the journey.
The island appeared shortly before lunch.
Tall trees covered the northern side of the hill.
We tied the rope to a post and climbed the path.
At the top stood the ruins of an ancient castle.
Wild flowers were growing between the fallen stones.
From the tower you could see the entire coast.
We ate our meal in the shade and told stories.
Later the younger children went swimming in the bay.
I fell asleep on the grass with a book on my face.
When I opened my eyes the sky was turning red.
The wind had disappeared and the ocean was perfectly still.
We had no choice but to use the paddles.
It was hard work and my shoulders began to hurt.
Mother sang an old song to keep us moving together.
The stars came out long before we reached the land.
Our friends were waiting there with lamps and hot soup.
They had been worried and were about to call the police.
That night we all slept better than ever before.
During the winter the boat rested under a thick cover.
Snow collected on top of it and melted in the spring.
My sister spent those months drawing at her desk.
Yesterday she showed me the plans for her next adventure.
This time she intends to build a house in the forest.
I have already promised to help her with the roof.
Father says that it is the worst idea in the world.
He is going into town early in the morning.""".replace("\n", " ")


def _build_dense_prompt() -> str:
    """Return a text of few characters and many tokens, with no full stop at which a server could split it."""
    items = [
        f"{index * 7919 % 100_000} x{index * 104_729 % 4096:03X} {index * 37 % 100}% "
        f"{chr(0x4E00 + index * 613)}{chr(0x1F600 + index)}"  # a Chinese character and an emoji
        for index in range(1, 13)
    ]
    return "Read this list " + ", ".join(items)


DENSE_PROMPT = _build_dense_prompt()
