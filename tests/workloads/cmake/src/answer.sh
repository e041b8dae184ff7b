# shellcheck shell=sh
echo "#define ANSWER $ANSWER"
