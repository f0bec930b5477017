// What main.cpp needs to run a launcher on files and judge its results. It is the same in every export.
//
//   check [FOLDER [DEVICE]]     FOLDER defaults to "data", DEVICE to 0
//
// A file holds an array's bytes from its lowest address to its highest. The exit status is 0 if every result
// matches, 1 if one does not or a kernel refused its operands, and 2 if the check could not be made.
#ifndef TILEWRIGHT_HARNESS_H
#define TILEWRIGHT_HARNESS_H

#include <stddef.h>

namespace harness {

enum Element { Bits, Float16, Bfloat16, Float32 };

void Start(int argc, char** argv);
void* Stream();

// Device memory, filled with 0xFF or from FOLDER/NAME.bin. The result is the address of the first element,
// which lies `first_byte` into it.
void* Allocate(const char* name, size_t size_bytes, size_t first_byte = 0);
void* Load(const char* name, size_t size_bytes, size_t first_byte = 0);

// Exits unless `error` is ACL_SUCCESS.
void Check(const char* what, int error);
void Synchronize();
// The little-endian integer in an allocation.
long long Status(const char* name);
void ReportFault(const char* fault);

// Saves the array as FOLDER/NAME.actual.bin and compares it with FOLDER/NAME.expected.bin. Floats match if
// |error| <= tolerance * (|expected| + the RMS of the expected values); NaNs and infinities, by position.
void Compare(const char* name, Element element, double tolerance = 0);

// Releases the device, and returns the exit status.
int Finish();

}  // namespace harness

#endif  // TILEWRIGHT_HARNESS_H
