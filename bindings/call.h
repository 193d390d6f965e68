// Devices and streams: what surrounds a call into the library.
#pragma once

#include <string>

#include "arguments.h"
#include "octavo/device.h"

namespace octavo::python {

struct DeviceObject : nb::object {
  NB_OBJECT_DEFAULT(DeviceObject, object, "octavo._types.Device", accept_any)
};

/// From "cpu", "cuda" or "cuda:1", or a torch device.
Device device_of(const Check& check, nb::handle device);
std::string name_of(Device device);

/// For a torch tensor on a GPU, torch's current stream and its allocator. Other libraries order
/// their arrays before the default stream when they hand them over.
StreamScope stream_of(nb::handle array, Device device);

/// Chooses the stream for one of the call's arrays, and releases the GIL.
class Call {
 public:
  Call(nb::handle array, const View& view) : stream_(stream_of(array, view.device)) {}

 private:
  StreamScope stream_;
  nb::gil_scoped_release release_;
};

}  // namespace octavo::python
