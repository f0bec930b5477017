#include "harness.h"

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "acl/acl.h"

namespace harness {
namespace {

using Bytes = std::vector<uint8_t>;

struct Allocation {
    void* address;
    size_t size_bytes;
};

std::string folder = "data";
int32_t device = 0;
aclrtStream stream = nullptr;
std::map<std::string, Allocation> allocations;
bool has_failed = false;

[[noreturn]] void Stop(const std::string& message)
{
    std::fprintf(stderr, "error: %s\n", message.c_str());
    std::exit(2);
}

Bytes Read(const std::string& name, size_t size_bytes)
{
    const std::string path = folder + "/" + name;
    Bytes bytes(size_bytes + 1);  // one more, to notice a file that is too long
    std::FILE* file = std::fopen(path.c_str(), "rb");
    if (file == nullptr || std::fread(bytes.data(), 1, bytes.size(), file) != size_bytes) {
        Stop(path + " must be a file of " + std::to_string(size_bytes) + " bytes");
    }
    std::fclose(file);
    bytes.pop_back();
    return bytes;
}

void Write(const std::string& name, const Bytes& bytes)
{
    const std::string path = folder + "/" + name;
    std::FILE* file = std::fopen(path.c_str(), "wb");
    if (file == nullptr || (!bytes.empty() && std::fwrite(bytes.data(), bytes.size(), 1, file) != 1) ||
        std::fclose(file) != 0) {
        Stop("cannot write " + path);
    }
}

void* Upload(const char* name, const Bytes& bytes, size_t first_byte)
{
    void* address = nullptr;
    if (!bytes.empty()) {
        Check("aclrtMalloc", aclrtMalloc(&address, bytes.size(), ACL_MEM_MALLOC_HUGE_FIRST));
        Check("aclrtMemcpy",
              aclrtMemcpy(address, bytes.size(), bytes.data(), bytes.size(), ACL_MEMCPY_HOST_TO_DEVICE));
    }
    allocations[name] = {address, bytes.size()};
    return static_cast<uint8_t*>(address) + first_byte;
}

Bytes Download(const Allocation& allocation)
{
    Bytes bytes(allocation.size_bytes);
    if (!bytes.empty()) {
        Check("aclrtMemcpy", aclrtMemcpy(bytes.data(), bytes.size(), allocation.address, bytes.size(),
                                         ACL_MEMCPY_DEVICE_TO_HOST));
    }
    return bytes;
}

size_t Width(Element element) { return element == Bits ? 1 : element == Float32 ? 4 : 2; }

double SmallestStep(Element element)
{
    return std::ldexp(1.0, element == Float16 ? -24 : element == Bfloat16 ? -133 : -149);
}

double Value(const Bytes& bytes, size_t index, Element element)
{
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[index * Width(element)], Width(element));
    if (element == Bits) {
        return bits;
    }
    if (element == Float16) {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        const double magnitude = exponent == 31  ? (fraction ? NAN : INFINITY)
                                 : exponent == 0 ? std::ldexp(fraction, -24)
                                                 : std::ldexp(1024 + fraction, exponent - 25);
        return bits >> 15 ? -magnitude : magnitude;
    }
    bits <<= element == Bfloat16 ? 16 : 0;
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
}

double RootMeanSquare(const Bytes& bytes, Element element)
{
    double sum = 0, count = 0;
    for (size_t i = 0; i < bytes.size() / Width(element); ++i) {
        const double value = Value(bytes, i, element);
        if (std::isfinite(value)) {
            sum += value * value;
            count += 1;
        }
    }
    return count > 0 ? std::sqrt(sum / count) : 0;
}

}  // namespace

void Start(int argc, char** argv)
{
    char* rest = nullptr;
    if (argc > 1) {
        folder = argv[1];
    }
    if (argc > 2) {
        device = static_cast<int32_t>(std::strtol(argv[2], &rest, 10));
    }
    if (argc > 3 || (rest != nullptr && *rest != '\0')) {
        Stop("the arguments are [FOLDER [DEVICE]], and DEVICE is a number");
    }
    Check("aclInit", aclInit(nullptr));
    Check("aclrtSetDevice", aclrtSetDevice(device));
    Check("aclrtCreateStream", aclrtCreateStream(&stream));
}

void* Stream() { return stream; }

void* Allocate(const char* name, size_t size_bytes, size_t first_byte)
{
    return Upload(name, Bytes(size_bytes, 0xFF), first_byte);
}

void* Load(const char* name, size_t size_bytes, size_t first_byte)
{
    return Upload(name, Read(std::string(name) + ".bin", size_bytes), first_byte);
}

void Check(const char* what, int error)
{
    if (error != ACL_SUCCESS) {
        Stop(std::string(what) + " returned " + std::to_string(error));
    }
}

void Synchronize() { Check("aclrtSynchronizeStream", aclrtSynchronizeStream(stream)); }

long long Status(const char* name)
{
    const Bytes bytes = Download(allocations.at(name));
    long long status = 0;
    std::memcpy(&status, bytes.data(), bytes.size());
    return status;
}

void ReportFault(const char* fault)
{
    if (fault != nullptr) {
        std::printf("the kernel refused its operands: %s\n", fault);
        has_failed = true;
    }
}

void Compare(const char* name, Element element, double tolerance)
{
    const Bytes actual = Download(allocations.at(name));
    Write(std::string(name) + ".actual.bin", actual);
    const Bytes expected = Read(std::string(name) + ".expected.bin", actual.size());
    const char* unit = element == Bits ? "byte" : "element";
    const size_t count = actual.size() / Width(element);
    const double rms = element == Bits ? 0 : RootMeanSquare(expected, element);
    const double floor = element == Bits ? 0 : SmallestStep(element);
    size_t wrong = 0;
    for (size_t i = 0; i < count; ++i) {
        const double found = Value(actual, i, element), wanted = Value(expected, i, element);
        const bool matches = std::isfinite(wanted)
                                 ? std::fabs(found - wanted) <= tolerance * (std::fabs(wanted) + rms) + floor
                                 : found == wanted || (std::isnan(found) && std::isnan(wanted));
        if (!matches && ++wrong <= 5) {
            std::printf("%s: %s %zu is %.9g, not %.9g\n", name, unit, i, found, wanted);
        }
    }
    std::printf("%s: %zu of %zu %ss match\n", name, count - wrong, count, unit);
    has_failed = has_failed || wrong > 0;
}

int Finish()
{
    for (const auto& entry : allocations) {
        if (entry.second.address != nullptr) {
            Check("aclrtFree", aclrtFree(entry.second.address));
        }
    }
    Check("aclrtDestroyStream", aclrtDestroyStream(stream));
    Check("aclrtResetDevice", aclrtResetDevice(device));
    Check("aclFinalize", aclFinalize());
    std::puts(has_failed ? "FAILED" : "PASSED");
    return has_failed ? 1 : 0;
}

}  // namespace harness
