import subprocess
import sys
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from toolwave.dispatcher.builtin.shell.analysis import analyse
from toolwave.dispatcher.builtin.shell.syntax import MAX_CHARS, MAX_PUNCTUATION

READ_ONLY = r"""
sleep 1
echo a; seq 3; true
printf 'A\377\000B'
printf '%-5s %d\n' "$USER" 3
ls -la ~ *.py {a,b} $HOME "${HOME}/x"
cat a.txt 2>/dev/null | grep -c "x$" 2>&1 | wc -l >&2
cd sub && grep -rn 'a|b; rm $(x)' . || echo "no \$(match)"
grep "a$\|é" < a.txt &>/dev/null
cat <<< "$HOME"  # > out
(cd sub; ls) && { pwd; } 2>/dev/null
for f in *.txt; do wc -l "$f"; done
if [ -f a.txt ]; then cat a.txt; elif test -d sub; then ls sub; else exit 2; fi
[ "$a" = "$b" ]
[[ -f a.txt && $x == y* ]]
! grep -q $'\t' a.txt
LC_ALL=C sort -rn -k2 src/*.txt | uniq -c | head -3
uniq -c a.txt
find . \( -name '*.py' -o -name '*.rs' \) -print
rg --pretty -n TODO src
sed -n '1,20p;/^def [a-z]*/p' a.txt
sed -E -e 's/[[:space:]]+$//g' -e 's|a|w|' a.txt
awk -F: '{print $1}' a.txt
command -v git
date +%s
""".strip().splitlines()

OPAQUE = r"""
make
git status
git diff
./ls
$cmd a
l? a
echo a > b
echo a >> b
echo a >| b
echo a &> b
echo a >& b
echo a 3<> b
echo a > /dev/null/../b
echo a >/dev/nullx
{ echo a; } > b
> b
ls {PATH}>/dev/null
cat < /dev/tcp/localhost/1
cat < $file
echo $(touch b)
echo "`touch b`"
echo "a $(touch b)"
cat <(touch b)
cat <<< $(touch b)
echo ${x:=1}
echo ${x@P}
echo ${!x}
echo $((x = 1))
echo $[x]
echo "$[x]"
((ls))
echo \ #$(touch b)
PATH=. ls
LC_ALL=$(touch b) ls
PATH=.; ls
export A=1
for PATH in .; do ls; done
printf -v PATH .
printf '%n' PATH
printf "$format" PATH
ls() { touch b; }; ls
ls; touch b
ls | tee b
ls && rm b
if true; then rm b; fi
sleep 1 &
time ls
env touch b
command touch b
eval ls
xargs rm
sort -o b a
sort -rob a
sort '-'o b a
sort --out=b a
sort --compress-program=x a
sort >/dev/null -o b a
sort *
sort $options a
sort {-o,b} a
uniq a b
uniq - b
uniq -- -a -b
uniq src/*
find . -delete
find . -exec touch b \;
find . -fprintf b x
find . "$action"
rg --pre=./x a
rg --pre ./x a
sed -i s/a/b/ a
sed -ni p a
sed s/a/b/ a -i
sed --in-place p a
sed -f script a
sed 'w b' a
sed 's/a/b/w b' a
sed 's/a/b/e' a
sed '1e touch b' a
sed -e p -e 'w b' a
sed 's/[/]/;s/w b/c/' a
sed 's/[]/]/;s/w b/c/' a
sed 's/[^]/]/;s/w b/c/' a
awk '{print > "b"}' a
awk 'BEGIN{system("touch b")}'
awk -f script a
tree -o b
file -C
date -s now
test -v 'a[$(touch b)]'
[ $x ]
[ a > b ]
[[ 'a[$(touch b)]' -eq 1 ]]
echo 'unclosed
ls |
""".strip().splitlines()


@pytest.mark.parametrize("command", [*READ_ONLY, "ls \\\n  -l\n\n# note\n(pwd)\nls |\n wc\n"])
def test_read_only(command: str) -> None:
    assert analyse(command).read_only


@pytest.mark.parametrize(
    "command",
    [
        *OPAQUE,
        "cat <<END\n`touch b`\nEND",
        "sort -\\\no b a",
        "echo a\n\\touch b",
        "echo a\r#$(touch b)",
        "ls # note \\\ntouch b",
        'echo "$\\\n(touch b)"',
    ],
)
def test_opaque(command: str) -> None:
    assert not analyse(command).read_only


@pytest.mark.parametrize("unit", ["a|", ")", "$(", "( ", "ls && ", "echo a ", "'a'", '"$a"'])
def test_long_commands_are_quick(unit: str) -> None:
    began = time.process_time()
    for count in (MAX_PUNCTUATION // 2, MAX_CHARS // len(unit), 1_000_000):
        analyse(unit * count)
    assert time.process_time() - began < 1


def test_deep_nesting_needs_no_stack() -> None:
    assert analyse("( " * 120 + "ls" + " )" * 120).read_only


FRAGMENTS = [
    *" \n\\'\"`$#;|&<>(){}[]!*=é",
    "echo ",
    "[[ ",
    " ]]",
    "if ",
    "fi",
    "do ",
    "done",
    "-eq",
]


@settings(deadline=None, max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join))
def test_any_text_gets_an_answer_and_hides_no_writer(text: str) -> None:
    analyse(text)
    assert not analyse(f"touch b; {text}").read_only


def test_the_parser_loads_on_first_use() -> None:
    check = "import sys, toolwave.dispatcher.builtin.shell; sys.exit('tree_sitter' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)
