// Elements, on-chip memories, the scalar cache, and device memory.
#include <algorithm>
#include <cstdlib>
#include <map>

#include "acl/acl.h"
#include "internal.h"

void* model_last_stream;

namespace model {
namespace {

constexpr int64_t KIB = 1024;

// By TPosition.
constexpr int64_t CAPACITY_A2[] = {192 * KIB, 512 * KIB, 64 * KIB, 64 * KIB, 128 * KIB, 1 * KIB};
constexpr int64_t CAPACITY_950[] = {248 * KIB, 512 * KIB, 64 * KIB, 64 * KIB, 256 * KIB, 4 * KIB};

std::map<uintptr_t, int64_t> line_writers;

}  // namespace

// E4M3 has no infinity: its highest code is NaN, and all others are numbers.
uint16_t Encode(double value, Type type)
{
    const int fraction_bits = type.fraction_bits, sign_bit = 1 << (8 * type.bytes - 1);
    const int bias = (sign_bit >> (fraction_bits + 1)) - 1, sign = std::signbit(value) ? sign_bit : 0;
    const int overflow = fraction_bits == 3 ? 0x7F : (2 * bias + 1) << fraction_bits;
    if (!std::isfinite(value)) {
        return std::isnan(value) ? sign_bit - 1 : sign | overflow;
    }
    const int exponent = std::max(std::ilogb(value), 1 - bias);
    const int steps = int(std::nearbyint(std::ldexp(std::fabs(value), fraction_bits - exponent)));
    return sign | std::min(((exponent + bias - 1) << fraction_bits) + steps, overflow);
}

float Decode(uint16_t bits, Type type)
{
    const int fraction_bits = type.fraction_bits, sign_bit = 1 << (8 * type.bytes - 1);
    const int bias = (sign_bit >> (fraction_bits + 1)) - 1, one = 1 << fraction_bits;
    const int exponent = (bits % sign_bit) >> fraction_bits, fraction = bits % one;
    const double magnitude =
        exponent == 2 * bias + 1 && (fraction_bits != 3 || fraction == 7)
            ? (fraction ? NAN : INFINITY)
            : std::ldexp(exponent ? one + fraction : fraction, std::max(exponent, 1) - bias - fraction_bits);
    return float(bits & sign_bit ? -magnitude : magnitude);
}

uint8_t* Place::Bytes(int64_t offset, int64_t count) const
{
    REQUIRE(begin <= address + offset && address + offset + count <= end);
    return memory + address + offset;
}

double Place::Get(int64_t index) const
{
    uint64_t bits = 0;
    std::memcpy(&bits, Element(index), type.bytes);
    if (type.fraction_bits == 0) {
        const int spare_bits = 64 - 8 * type.bytes;
        return type.is_signed ? double(int64_t(bits << spare_bits) >> spare_bits) : double(bits);
    }
    float value;
    std::memcpy(&value, &bits, sizeof value);
    return type.bytes == 4 ? value : Decode(uint16_t(bits), type);
}

void Place::Set(int64_t index, double value) const
{
    const Value element = type.fraction_bits == 0 ? Value(int64_t(value))
                          : type.bytes == 4       ? Value(float(value))
                                                  : Value(Encode(value, type));
    std::memcpy(Element(index), element.bytes, type.bytes);
}

void BeginLaunch() { line_writers.clear(); }

uint8_t* MemoryOf(Core& owner, TPosition position)
{
    std::vector<uint8_t>& memory = owner.memories[int(position)];
    memory.resize((Is950() ? CAPACITY_950 : CAPACITY_A2)[int(position)] + 1024, 0xFF);  // NaN in every float type
    return memory.data() + -uintptr_t(memory.data()) % 1024;
}

// In a mixed block, a core may name the other kind's memories. A cube core then means the first UB.
Place Allocate(TPosition position, Type type, uint32_t address, uint32_t count)
{
    const int number = int(position);
    const int64_t capacity = (Is950() ? CAPACITY_950 : CAPACITY_A2)[number];
    const int64_t end = address + int64_t{count} * type.bytes;
    REQUIRE(count > 0 && address % 32 == 0 && end % 32 == 0 && end <= capacity);
    const bool is_of_cube = position != TPosition::VECCALC;
    uint8_t* memory = MemoryOf(is_of_cube == core->is_cube ? *core : InBlock(is_of_cube), position);
    return {position, type, memory, address, address, end};
}

void LoadScalar(const Place& place, void* value)
{
    for (int i = 0; i < place.type.bytes; ++i) {
        const auto dirty = core->dirty_bytes.find(place.Bytes(i, 1));
        static_cast<uint8_t*>(value)[i] = dirty == core->dirty_bytes.end() ? *place.Bytes(i, 1) : dirty->second;
    }
}

// A store to GM waits in the core's cache, whose lines of 64 B are written back whole.
void StoreScalar(const Place& place, const void* value)
{
    for (int i = 0; i < place.type.bytes; ++i) {
        uint8_t* address = place.Bytes(i, 1);
        if (place.position == TPosition::GM) {
            const int64_t writer =
                line_writers.emplace(uintptr_t(address) / 64, core->number).first->second;
            REQUIRE(writer == core->number);
            address = &core->dirty_bytes[address];
        }
        *address = static_cast<const uint8_t*>(value)[i];
    }
}

void FlushScalarCache()
{
    for (const auto& [address, byte] : core->dirty_bytes) {
        *address = byte;
    }
    core->dirty_bytes.clear();
}

bool IsInUb(const void* address, int64_t size)
{
    const uint8_t* ub = MemoryOf(*core, TPosition::VECCALC);
    return address >= ub && address <= ub + 248 * KIB - size;
}

void SetAtomic(int kind, Type type)
{
    REQUIRE(type.bytes <= 4 && type.is_signed);
    core->atomic = Atomic(kind);
}

void Combine(Atomic atomic, const Place& dst, int64_t index, double value)
{
    const double old = dst.Get(index);
    dst.Set(index, value);
    if (const double rounded = dst.Get(index); atomic != Atomic::NONE) {
        dst.Set(index, atomic == Atomic::ADD ? old + rounded : (atomic == Atomic::MAX ? Max : Min)(old, rounded));
    }
}

}  // namespace model

bfloat16_t AscendC::ToBfloat16(float value)
{
    bfloat16_t result;
    result.bits = model::Encode(value, type_of<bfloat16_t>);
    return result;
}

float AscendC::ToFloat(bfloat16_t value) { return model::Decode(value.bits, type_of<bfloat16_t>); }

// With MODEL_SLICES, every array starts inside a cache line, as a slice of a larger one may.
aclError aclrtMalloc(void** address, size_t size, aclrtMemMallocPolicy)
{
    const size_t skew = std::getenv("MODEL_SLICES") ? 40 : 0;
    if (size == 0 || posix_memalign(address, 512, skew + size) != 0) {
        return 1;
    }
    *address = static_cast<uint8_t*>(*address) + skew;
    return ACL_SUCCESS;
}

aclError aclrtFree(void* address)
{
    std::free(static_cast<uint8_t*>(address) - uintptr_t(address) % 512);
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void* dst, size_t dst_size, const void* src, size_t size, aclrtMemcpyKind)
{
    std::memcpy(dst, src, size);
    return size > dst_size;
}

aclError aclrtMemsetAsync(void* dst, size_t dst_size, int32_t value, size_t size, aclrtStream)
{
    std::memset(dst, value, size);
    return size > dst_size;
}
