"""The first words of user turns. The target invents the rest, and these spread it over many tasks."""

import re

import numpy as np

# In an opening, `<name>` stands for one of `_FILLERS[name]`, and `<2-9>` for a number in that range.
_CHAT = """
What is|What are the main|What is the difference between|What would happen if|What should I
How do I|How does|How can we|How many|Why do|Why is|When did|Where can I|Who was|Which is better,
Is it true that|Should I|Can you explain|Could you help me|Can you suggest|Tell me about
I need advice on|I am planning|I'm trying to understand|I have been asked to|My friend says that
Explain how|Explain, in simple terms,|Describe the|Compare|Discuss the role of|Summarize the
List <3-10>|Give me <3-10> tips for|Suggest <3-8> ways to|Create a plan for|Design a|Evaluate the
Translate this sentence into|Rewrite the following text|Correct the grammar of this paragraph:
Read the following passage and|Extract the|Classify the following|Here is a review:
Explain the basics of <topic>, and|I have a question about <topic>.|In <topic>, what|In <topic>, how
What are the key ideas of <topic>, and|I am studying <topic>. Can you|Give an example from <topic> of
Write <piece> about|Write <piece> on <topic> that|Draft <piece> for|Help me write <piece>
Imagine you are <role>.|You are <role>. Explain|Act as <role> and|As <role>, how would you
"""
_CODE = """
Write a <language> function that|Write a <language> program to|How do I use <language> to
Implement <algorithm> in <language>|Write a function that takes <data> and|In Python, given <data>,
Write a Python function to <verb> <data>|Create a Python class that|Explain how <algorithm> works, and
Given <data>, write code to|You are given <data>. Your task is to|Write a SQL query that
What does this code do?\\n\\n```python\\n|Find the bug in this code:\\n\\n```python\\ndef
Finish this function:\\n\\n```python\\ndef <verb>_|Write unit tests for this:\\n\\n```python\\ndef
Fill in the body, following the docstring.\\n\\n```python\\ndef <verb>_|Write a shell script that
Implement the following.\\n\\n```python\\nfrom typing import List\\n\\ndef|I get this error in <language>:
Please write the code for this signature:\\n\\n```python\\ndef|Optimize this <language> code:
"""
_ARITHMETIC = """
<name> has <3-60> <things>.|<name> buys <2-24> <things> for $<2-90>|<name> sells <5-80> <things>
<name> earns $<8-45> an hour.|<name> is <5-60> years old.|<name> and <name> share <12-240> <things>.
A shop has <20-900> <things>.|A box holds <4-48> <things>.|A class of <16-40> students
A car travels <20-400> miles|A rectangle is <3-40> meters long|There are <10-500> <things> in
Every day, <name>|If <2-12> <things> cost $<3-99>,|A recipe needs <2-9> cups of|A tank holds <20-900>
Solve step by step: <name> has|Here is a word problem. <name>|What is <2-95>% of|Calculate <12-999> *
Solve for x: <2-12>x +|Find the value of|What is the probability that|Find the sum of|Simplify
"""
_FILLERS = {
    "topic": """physics|chemistry|biology|astronomy|geology|medicine|nutrition|psychology|philosophy
        ethics|economics|finance|marketing|law|politics|ancient history|modern history|geography|art
        music|literature|film|education|statistics|engineering|architecture|machine learning|cooking
        computer security|climate science|gardening|travel|sport|linguistics|logic|management""",
    "piece": """a short story|a poem|an email|a formal letter|a blog post|an essay|a speech|a dialogue
        a product description|a news report|a cover letter|an outline|a review|a paragraph""",
    "role": """a teacher|a doctor|a chef|a historian|a detective|a travel guide|a lawyer|a coach
        a software engineer|a scientist|a novelist|a business owner|an astronaut|a translator""",
    "language": "Python|Python|Python|Python|JavaScript|Java|C++|C|Go|Rust|TypeScript",
    "algorithm": """binary search|merge sort|a hash table|a linked list|a stack|a queue|recursion
        breadth-first search|dynamic programming|a binary tree|a cache|a prime sieve""",
    "data": """a list of integers|a string|two strings|a dictionary|a list of words|a matrix|a number n
        a sorted array|a sentence|a list of floats|a positive integer|two lists|a text file""",
    "verb": "count|find|sort|sum|check|is|get|remove|reverse|filter|merge|parse|convert|max|split",
    "name": """Anna|Ben|Carlos|Dana|Emma|Farid|Grace|Hugo|Ines|Jack|Kim|Lena|Mark|Nina|Omar|Priya|Ravi
        Sara|Tom|Uma|Victor|Wei|Yusuf|Zoe|A farmer|A baker|A teacher""",
    "things": """apples|books|pencils|eggs|cookies|tickets|marbles|chairs|stamps|bottles|shirts|coins
        flowers|sandwiches|toys|oranges|boxes|cards""",
}


def _entries(text: str) -> list[str]:
    return [entry.strip().replace("\\n", "\n") for entry in re.split(r"[|\n]", text.strip())]


_GROUPS = [_entries(text) for text in (_CHAT, _CODE, _ARITHMETIC)]
_SHARES = (0.5, 0.25, 0.25)
_CHOICES = {name: _entries(text) for name, text in _FILLERS.items()}


def draw_seed_prompt(random: np.random.Generator) -> str:
    def one_of(options: list[str]) -> str:
        return options[random.integers(len(options))]

    def fill(blank: re.Match[str]) -> str:
        if blank[1] in _CHOICES:
            return one_of(_CHOICES[blank[1]])
        least, most = map(int, blank[1].split("-"))
        return str(random.integers(least, most + 1))

    return re.sub(r"<([\w-]+)>", fill, one_of(_GROUPS[random.choice(len(_GROUPS), p=_SHARES)]))
