// Which work of two streams is ordered, by vector clocks. Work runs at once here, so only this can tell of a race.
#pragma once
#include <c10/core/Stream.h>

#include <map>
#include <mutex>
#include <string>

namespace stream_order {
using Key = std::pair<int, int64_t>;    // a device and one of its streams
using Clock = std::map<Key, int64_t>;  // how much of each stream's work is known to come before

inline Key key_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

inline void join(Clock& into, const Clock& other) {
  for (auto& [key, tick] : other) into[key] = std::max(into[key], tick);
}

// The latest read and the latest write of one allocation, by each stream.
struct Access {
  int64_t tick;
  std::string operation;
};
using Accesses = std::map<std::pair<Key, bool>, Access>;

class Order {
  std::mutex lock;
  std::map<Key, Clock> streams;
  Clock host;  // what the host has waited for, and so comes before all that it launches later

 public:
  Clock record(Key stream) {
    std::lock_guard held(lock);
    Clock clock = streams[stream];
    return join(clock, host), clock;
  }
  void wait(Key stream, const Clock& event) {
    std::lock_guard held(lock);
    join(streams[stream], event);
  }
  void wait_on_host(const Clock& event) {
    std::lock_guard held(lock);
    join(host, event);
  }
  void wait_on_host(int device) {
    std::lock_guard held(lock);
    for (auto& [key, clock] : streams)
      if (key.first == device) join(host, clock);
  }
  // Returns the operation that this one races with, if there is one.
  std::string access(Accesses& earlier, Key stream, bool writes, const std::string& operation) {
    std::lock_guard held(lock);
    Clock& own = streams[stream];
    std::string rival;
    for (auto& [who, access] : earlier) {
      auto& [other, wrote] = who;
      if (other != stream && (writes || wrote) && std::max(own[other], host[other]) < access.tick) rival = access.operation;
    }
    if (writes) earlier.clear();
    earlier[{stream, writes}] = {++own[stream], operation};
    return rival;
  }
};
}  // namespace stream_order
