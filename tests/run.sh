#!/usr/bin/env bash
# Runs the whole suite in parallel, or with --in-process only the quick tests that start no program and load no download.
set -uo pipefail
cd "$(dirname "$0")/.."

# The suite is bound by CPU time: nothing is compiled twice, and the workers, not their threads, share the cores.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive
# At the lowest priority no test can starve another's child that lowers its own. tests/support/priority.py raises
# whatever carries live audio.
pytest=(nice -n 19 .venv/bin/pytest --quiet --dist loadfile --no-loadscope-reorder --timeout 600)

if [[ ${1-} == --in-process ]]; then
  # These interpret kernels, hold whole conversations with a miniature, import other people's packages, or take real time.
  lengthy=(tests/{e2e,miniature,livekit_plugin/test_session.py}
    tests/kame_engine/{kernels/test_{attention,check,compile,sampling},model/test_mimi}.py
    tests/kame_engine/runtime/test_{export,miniature,pages,paging,quantized_cache}.py
    tests/kame_agent/{audio/test_pacer,call/test_{opening,unruly},doctor/test_habits,phone/test_options,web/test_twilio}.py
    tests/kame_agent/oracle/test_{consent,plugins,services,startup,turns}.py)
  KAME_TEST_IN_PROCESS=1 exec "${pytest[@]}" -n 3 -rfE "${lengthy[@]/#/--ignore=}"
fi

# These compute, and keep no real time. One process runs them beside all the rest, in the time that live calls leave.
patient=(tests/{kame_engine,miniature,test_imports.py,test_python_api.py}
  tests/kame_agent/{audio,cli,conversation,dialogue,doctor,evals,local,rooms,speakers,tools}
  tests/kame_agent/{call/test_{unruly,forced_words},oracle/test_{startup,plugins},phone/test_options}.py)
# These keep real time with the trained miniature, every local model or several calls at once, so they take turns.
crowded=(tests/e2e/test_duplex.py tests/e2e/test_live_clients.py tests/e2e/test_phone.py tests/e2e/test_room.py)

log=$(mktemp)
trap 'rm -f "$log"' EXIT
"${pytest[@]}" -n 0 "${patient[@]}" >"$log" 2>&1 &

# One stage at a time, since a quick test behind live audio gets no time at all.
# The end-to-end tests have processes of their own, since a thread stays in the network namespace where it began.
status=0
"${pytest[@]}" -n 3 --ignore tests/e2e "${patient[@]/#/--ignore=}" || status=1
"${pytest[@]}" -n 3 tests/e2e "${crowded[@]/#/--ignore=}" || status=1
"${pytest[@]}" -n 0 "${crowded[@]}" || status=1
wait $! || status=1
cat "$log"
exit "$status"
