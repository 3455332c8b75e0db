// Writing tokens to a cache's pages, and reading them back.
#ifndef FASTATTN_CACHE_H
#define FASTATTN_CACHE_H

#include "types.h"

#endif
