#!/usr/bin/env bash
# ./spark-submit.sh [SPARK-SUBMIT FLAGS] VERB [OPTIONS]
#
# Makes .venv from the lock file on first use, then runs a verb through spark-submit: the one in SPARK_HOME if
# that is set, and otherwise PySpark's own. `--help` lists the verbs; `test [PYTEST ARGS]` runs the tests.
set -euo pipefail

script=${BASH_SOURCE[0]}
[[ -L $script ]] && script=$(readlink -f "$script")
root=$(CDPATH='' cd -- "$(dirname -- "$script")" && pwd)
venv=$root/.venv
python=$venv/bin/python

fail() {
  printf 'Error: %s\n' "$2" >&2
  exit "$1"
}

require_java() {
  local version how='Install Java 17 or 21 (apt install default-jre-headless, brew install openjdk@17, or
https://adoptium.net), and put it on the PATH or set JAVA_HOME.'
  version=$("${JAVA_HOME:+$JAVA_HOME/bin/}java" -version 2>&1) ||
    fail 1 "Spark needs Java, and there is none ${JAVA_HOME:+at JAVA_HOME, }${JAVA_HOME:-on the PATH}. $how"
  if [[ $version =~ version\ \"(1\.)?([0-9]+) ]] && ((BASH_REMATCH[2] < 17)); then
    fail 1 "Spark needs Java 17 or newer, and this is Java ${BASH_REMATCH[2]}. $how"
  fi
}

find_python() {
  local candidate
  for candidate in python3 python3.14 python3.13 python3.12 python3.11 python3.10 python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
  done
  fail 1 'cate_spark needs Python 3.10 or newer on the PATH. Install it (apt install python3 python3-venv,
brew install python, or https://www.python.org/downloads).'
}

# A finished install leaves a copy of its lock file in .venv, and an interrupted one leaves `.installing`.
is_installed() {
  [[ -x $python && ! -e $venv/.installing ]] && cmp -s "$root/conf/$1" "$venv/$1"
}

install() {
  is_installed "$1" && return
  {
    if command -v flock >/dev/null; then flock 9 || true; fi # a second launcher waits for the first
    is_installed "$1" && return
    echo "Installing conf/$1 into $venv. This takes a few minutes, once."
    if [[ ! -x $python || -e $venv/.installing ]]; then
      local base
      base=$(find_python)
      rm -rf "${venv:?}"/*
      mkdir -p "$venv" && touch "$venv/.installing"
      "$base" -m venv "$venv" || fail 1 "Python could not make $venv. On Debian: apt install python3-venv."
    fi
    touch "$venv/.installing"
    "$python" -m pip install --quiet --disable-pip-version-check --no-deps \
      -r "$root/conf/$1" -e "$root" || fail 1 'The install failed, as pip says above. The next run redoes it.'
    cp "$root/conf/$1" "$venv/$1"
    rm "$venv/.installing"
    "$python" -c 'import lightgbm' 2>/dev/null || echo 'Warning: training needs the OpenMP library, which LightGBM
could not load. Install it: apt install libgomp1, dnf install libgomp, or brew install libomp.'
  } 9<"$script" >&2
}

run_tests() {
  local word words=()
  for word in "$@"; do
    [[ ($word == */* || $word == *.py*) && $word != /* && -e ${word%%::*} ]] && word=$PWD/$word
    words+=("$word")
  done
  require_java
  install requirements-dev.lock
  unset SPARK_HOME SPARK_REMOTE # the tests run on the locked PySpark, and never on a cluster
  cd "$root"
  exec "$python" -m pytest ${words[@]+"${words[@]}"}
}

# From here on, standard error passes through a filter for what the JVM prints past any logger.
filter_stderr() {
  local pipe
  pipe=$(mktemp -d)/stderr
  mkfifo "$pipe"
  CATE_SPARK_STDERR=$(tty <&2) || CATE_SPARK_STDERR=$pipe
  export CATE_SPARK_STDERR
  (
    trap '' INT TERM
    grep --text --line-buffered -Ev "$1" <"$pipe" || true
    rm -r "${pipe%/*}"
  ) >&2 &
  exec 2>"$pipe"
}

submit() {
  if [[ -n ${SPARK_HOME:-} ]]; then
    [[ -x $SPARK_HOME/bin/spark-submit ]] ||
      fail 2 "SPARK_HOME is $SPARK_HOME, which has no bin/spark-submit. Correct it, or unset it."
    install requirements.lock
  else
    require_java
    install requirements.lock
    SPARK_HOME=$("$python" -c 'from importlib.util import find_spec as f; print(*f("pyspark").submodule_search_locations)')
    export SPARK_HOME SPARK_CONF_DIR=${SPARK_CONF_DIR:-$root/conf}
  fi
  export SPARK_DRIVER_MEMORY=${SPARK_DRIVER_MEMORY:-4g} # it yields to --driver-memory and spark-defaults.conf
  # Under cron's bare locale, the JVM would garble accented arguments.
  [[ $(locale charmap 2>/dev/null) == UTF-8 ]] || export LC_ALL=C.UTF-8

  # In cluster mode the driver runs elsewhere, and spark-submit's log is all that there is to see.
  if [[ ! " ${flags[*]:-} " =~ (--deploy-mode|deployMode)[\ =]cluster ]]; then
    # Only this setting outranks a cluster's spark.pyspark.python. A later flag outranks it in turn.
    flags=(--conf "spark.pyspark.driver.python=$python" ${flags[@]+"${flags[@]}"})
    if [[ " ${flags[*]:-} $* " == *" --verbose "* ]]; then
      filter_stderr '.^' # matches nothing
    else
      export LOG4J_CONFIGURATION_FILE=${LOG4J_CONFIGURATION_FILE:-$root/cate_spark/spark/log4j2.properties}
      filter_stderr '^WARNING: .*(incubator|sun\.misc\.Unsafe)|netlib'
    fi
  fi
  exec "$SPARK_HOME/bin/spark-submit" ${flags[@]+"${flags[@]}"} "$root/jobs/cate.py" "$@"
}

flags=()
while [[ ${1:-} == -* && $1 != -h && $1 != --help ]]; do
  case ${1%%=*} in
    --config | --set | --history | --incoming | --model | --output)
      fail 2 "${1%%=*} goes after the verb. What comes before the verb is for spark-submit." ;;
  esac
  case $1 in
    --*=* | -v | --verbose | --supervise | --load-spark-defaults) count=1 ;;
    *) count=2 ;;
  esac
  (($# > count)) || fail 2 'The verb is missing: ./spark-submit.sh [SPARK-SUBMIT FLAGS] VERB [OPTIONS]. See --help.'
  flags+=("${@:1:count}")
  shift "$count"
done

case " $* " in
  " test "*) run_tests "${@:2}" ;;
  *" --help "* | *" -h "*) ;;
  " demo "* | " check "* | " train "* | " replan "* | " score "* | " evaluate "* | " monitor "* | " collect "* | " init "*"table:"*) submit "$@" ;;
  *) ((${#flags[@]} == 0)) || submit "$@" ;; # they may be what reaches a URL
esac
install requirements.lock
[[ -n ${SPARK_HOME:-} ]] || export SPARK_CONF_DIR=${SPARK_CONF_DIR:-$root/conf} # a URL starts Spark
exec "$python" "$root/jobs/cate.py" "$@"
