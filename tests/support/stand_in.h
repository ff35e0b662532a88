#ifndef TESTS_STAND_IN_H
#define TESTS_STAND_IN_H

/* Begins a function that takes the library's calls of `name`: see the makefile. */
#define STAND_IN(type, name, parameters) \
    type __real_##name parameters;       \
    type __wrap_##name parameters;       \
    type __wrap_##name parameters

#endif
