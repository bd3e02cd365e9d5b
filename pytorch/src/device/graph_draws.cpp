#include "device/graph_draws.h"

namespace manyrank::pytorch {

std::function<at::Generator()> GraphDraws::note_draw(const at::Generator& generator) {
  const std::shared_ptr<Source>& source = source_of(generator);
  return [source, ahead = reserve_words(generator, 0).offset - source->start.offset] {
    at::Generator own = new_generator(source->generator.device().index());
    own.set_current_seed(source->start.seed);
    own.set_offset(source->start.offset + ahead);
    return own;
  };
}

void GraphDraws::end_capture() {
  for (const auto& [identity, source] : sources_) {
    source->words = reserve_words(source->generator, 0).offset - source->start.offset;
    reserve_words(source->generator, -source->words);  // wraps round to the start
  }
}

void GraphDraws::begin_replay() {
  for (const auto& [identity, source] : sources_) {
    source->start = reserve_words(source->generator, source->words);
  }
}

const std::shared_ptr<GraphDraws::Source>& GraphDraws::source_of(const at::Generator& generator) {
  const PhiloxState now = reserve_words(generator, 0);  // refuses a CPU generator
  std::shared_ptr<Source>& source = sources_[state_identity(generator)];
  if (!source) source = std::make_shared<Source>(Source{generator.graphsafe_get_state(), now});
  return source;
}

}  // namespace manyrank::pytorch
