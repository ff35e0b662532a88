/* The address file: it is refused in one printable line, or lists members that can be dialled. */
#include "fuzz.h"

#include "base/settings.h"
#include "control/address_file.h"

static void check_member(const char *list)
{
    do {
        char host[HOST_SIZE];
        int port;
        size_t length = strcspn(list, ",");
        REQUIRE(settings_split_address(list, length, host, &port) && port > 0);
        list += length;
    } while (*list++);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    char *text = text_of(data, size);
    struct address_file file;
    if (address_file_parse("job", text, size, &file) == CONVOY_OK) {
        REQUIRE(file.count > 0 && file.count <= ADDRESS_FILE_MEMBERS);
        for (int i = 0; i < file.count; i++)
            check_member(file.members[i]);
    } else {
        REQUIRE(strstr(convoy_last_error(), "\"job\"") && is_printable(convoy_last_error()));
    }
    free(text);
    return 0;
}
