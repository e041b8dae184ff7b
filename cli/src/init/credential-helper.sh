# shellcheck shell=sh disable=SC2154
# Gives Bazel the token in HEADROOM_TOKEN, or in the file HEADROOM_TOKEN_FILE, or in the file above.
cat >/dev/null
token=${HEADROOM_TOKEN-$(cat -- "${HEADROOM_TOKEN_FILE:-$default}")} || exit
token=$(printf %s "$token" | LC_ALL=C tr -cd 'A-Za-z0-9._~+/=-')
printf '{"headers": {"Authorization": ["Bearer %s"]}}\n' "$token"
