// A user's C++: constant memory and temporary tensors go into calls as they are.
#include <convoy.h>

#include <cstdio>
#include <vector>

int main()
{
    const std::vector<double> values{1, 2, 3, 4};
    const int64_t shape[] = {2, 2};
    std::vector<double> sums(4);
    const convoy_tensor empty = convoy_vector(NULL, CONVOY_INT8, 0);
    convoy_member *member;
    if (convoy_create(nullptr, &member) != CONVOY_OK ||
        convoy_broadcast(convoy_world(member), empty, 0, nullptr) != CONVOY_OK ||
        convoy_allreduce(convoy_world(member), convoy_array(values.data(), CONVOY_FLOAT64, 2, shape),
                         convoy_vector(sums.data(), CONVOY_FLOAT64, 4), CONVOY_SUM,
                         nullptr) != CONVOY_OK ||
        convoy_leave(member) != CONVOY_OK) {
        std::fprintf(stderr, "%s\n", convoy_last_error());
        return 1;
    }
    return sums != values;
}
