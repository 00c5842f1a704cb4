// A C interface to llama.cpp's `--spec-type ngram-simple`, which libllama does not have.
// peers.mk compiles it with that project's own common/ngram-map.cpp.
#include <algorithm>

#include "log.h"
#include "ngram-map.h"

// These stand for its logger, which would bring in the rest of its command-line library.
int common_log_get_verbosity_thold() { return -1; }
common_log *common_log_main() { return nullptr; }
void common_log_add(common_log *, ggml_log_level, const char *, ...) {}

// Writes up to `most` tokens that may follow the last of `tokens`, and returns how many.
extern "C" __attribute__((visibility("default"))) int lookup(const llama_token *tokens, int count,
                                                             int matched, int most,
                                                             llama_token *draft) {
    const common_ngram_simple_config config = {uint16_t(matched), uint16_t(most)};
    const llama_tokens history(tokens, tokens + count - 1);
    const llama_tokens found = common_ngram_simple_draft(config, history, tokens[count - 1]);
    std::copy(found.begin(), found.end(), draft);
    return found.size();
}
