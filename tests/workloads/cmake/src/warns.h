#define DECLARE(name) int name
