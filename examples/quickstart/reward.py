"""The quickstart's reward, from 0 to 1: the share of the answer's four words that are the wanted one."""

ANSWER_WORDS = 4


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: object = None) -> float:
    return solution_str.split()[:ANSWER_WORDS].count(ground_truth) / ANSWER_WORDS
