"""Text that quoting tends to get wrong."""

from hypothesis import strategies as st

AWKWARD = [
    "two words",
    'it\'s "quoted"',
    "$(touch pwned) `touch pwned` $HOME",
    "{a,b} {{x}} [1] *",
    "line\n#SBATCH --nodes=9\n",
    "naïve 日本語 🙂",
    "back\\slash\\",
    "a=b,c;d|e&f>g #h %j",
    "",
]
_PARTS = st.sampled_from([*"'\"\\ $#%{}[],:=`\n\r\t!~", "$(x)"]) | st.characters(codec="utf-8", exclude_characters="\0")
TEXT = st.sampled_from(AWKWARD) | st.lists(_PARTS, max_size=12).map("".join)
